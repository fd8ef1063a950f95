//! A rate card for a machine of one's own.

use jiff::civil::Date;

use crate::{MONTH, plain};

#[derive(Debug)]
pub struct Machine {
    pub monthly_price: f64,
    pub currency: String,
    pub cpus: f64,
    pub memory_gib: f64,
    pub disk_gib: f64,
    /// How much of it sandboxes have requested on average, from 0 to 1.
    pub utilization: f64,
    /// The weights with which the price goes to CPU, memory and disk.
    pub shares: [f64; 3],
}

impl Machine {
    /// As TOML. At that utilization, a month's bills add up to the machine's price.
    pub fn rate_card(&self, date: Date) -> Result<String, String> {
        let Self { monthly_price, currency, cpus, memory_gib, disk_gib, utilization, shares } = self;
        let weight: f64 = shares.iter().sum();
        if [cpus, memory_gib, disk_gib, utilization, &weight].iter().any(|amount| **amount <= 0.0) {
            return Err("the machine's CPUs, memory, disk, utilization and shares must be above 0".into());
        }
        let price = |share: f64, amount: f64| plain(monthly_price * share / weight / (amount * utilization));
        let source = format!(
            "{} a month for {} vCPUs, {} GiB of memory and {} GiB of disk, {}% used, shared {}",
            plain(*monthly_price),
            plain(*cpus),
            plain(*memory_gib),
            plain(*disk_gib),
            plain(100.0 * utilization),
            shares.map(plain).join(":"),
        );
        let card = format!(
            "name = \"Self-hosted\"\ndate = {date}\nsource = {source:?}\ncurrency = {currency:?}\n\n\
             cpu_core_second = {}\nmemory_gib_second = {}\nstorage_gib_month = {}",
            price(shares[0], cpus * MONTH),
            price(shares[1], memory_gib * MONTH),
            price(shares[2], *disk_gib),
        );
        crate::RateCard::from_toml(&card).map(|_| card)
    }
}
