//! The meters' readings, by team and hour. What is in them means nothing to the store.

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::blob::PackId;
use crate::{Generation, Result, Store};

/// The name of an object with some of an hour's readings.
#[derive(Debug, Clone)]
pub struct UsagePage(String);

impl Store {
    async fn pages_below(&self, prefix: String) -> Result<Vec<UsagePage>> {
        let found = self.bucket().list(&prefix).await?;
        Ok(found.into_iter().map(|(name, _)| UsagePage(format!("{prefix}/{name}"))).collect())
    }

    pub async fn usage_pages_of(&self, team: &str, hour: Timestamp) -> Result<Vec<UsagePage>> {
        self.pages_below(directory(team, hour)).await
    }

    pub async fn all_usage_pages(&self) -> Result<Vec<UsagePage>> {
        let mut all = Vec::new();
        for team in self.teams().await? {
            all.extend(self.pages_below(format!("{team}/usage")).await?);
        }
        Ok(all)
    }

    pub async fn add_usage_page(&self, team: &str, hour: Timestamp, page: &impl Serialize) -> Result<()> {
        let name = format!("{}/{}", directory(team, hour), PackId::new(false));
        self.bucket().create_record(&name, page).await.map(drop)
    }

    pub async fn usage_page<T: DeserializeOwned>(&self, page: &UsagePage) -> Result<T> {
        self.bucket().record(&page.0).await
    }

    pub async fn drop_usage_pages(&self, generation: Generation, pages: Vec<UsagePage>) -> Result<()> {
        self.check_fence(generation).await?;
        self.bucket().delete(pages.into_iter().map(|page| page.0).collect()).await
    }
}

fn directory(team: &str, hour: Timestamp) -> String {
    format!("{team}/usage/{}", hour.strftime("%Y-%m-%dT%H"))
}
