//! Reaching a sandbox's ports. The guest dials them, so a server bound to localhost works.

use std::net::{Ipv4Addr, Ipv6Addr};

use hibernal_protocol::Request;

use super::{Sandbox, Tunnel};
use crate::admission::check_ports;
use crate::model::{Event, EventKind, PublicPorts, Reason};
use crate::{Error, ErrorKind, Result};

impl Sandbox {
    pub fn is_public(&self, port: u16) -> bool {
        match &self.record().ingress.public_ports {
            PublicPorts::All => true,
            PublicPorts::AllBut(ports) => !ports.contains(&port),
            PublicPorts::Only(ports) => ports.contains(&port),
        }
    }

    pub async fn set_public(&self, port: u16, public: bool) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            match (&mut record.ingress.public_ports, public) {
                (PublicPorts::All, true) => return Ok(()),
                (PublicPorts::All, false) => {
                    return Err(Error::new(
                        ErrorKind::Conflict,
                        "this sandbox was made with all of its ports public",
                    ));
                }
                (PublicPorts::Only(ports), true) | (PublicPorts::AllBut(ports), false) => {
                    ports.insert(port);
                }
                (PublicPorts::Only(ports), false) | (PublicPorts::AllBut(ports), true) => {
                    ports.remove(&port);
                }
            }
            check_ports(&record.ingress.public_ports)?;
            if record.ingress == turn.record().ingress {
                return Ok(());
            }
            let kind = if public { EventKind::PortPublished } else { EventKind::PortUnpublished };
            turn.announce(record, Event::now(kind, Reason::Requested).about(format!("port {port}"))).await
        })
        .await
    }

    /// The Host header that the port's server should see instead of the caller's.
    pub fn host_header(&self, port: u16) -> Option<String> {
        self.record().ingress.host_header.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()))
    }

    pub async fn dial(&self, port: u16) -> Result<Tunnel> {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let loopback = loopback.into_iter().filter(|_| self.record().ingress.loopback_ports);
        let addresses = loopback.chain([hibernal_net::SANDBOX.into()]).collect();
        let mut call = self.guest().await?.begin(&Request::Dial { addresses, port }).await?;
        call.reply::<()>().await.map(|()| call)
    }
}
