//! Finding the name that a connection claims in its first bytes.

use std::time::Duration;

use anyhow::{Result, ensure};
use hibernal_catalog::model::host_name;
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const MAX_OPENING: usize = 64 << 10;
const MAX_HEADERS: usize = 256;
const TLS_HANDSHAKE: u8 = 22;
/// For the rest of what has begun as a hello or a request.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Opening {
    /// All that was read.
    pub(super) bytes: Vec<u8>,
    pub(super) name: Option<String>,
    pub(super) is_tls: bool,
}

#[derive(Debug, PartialEq)]
enum Finding {
    Name(Option<String>),
    /// It is a hello or a request, and may yet name a host.
    Begun,
    Unsure,
}

/// A client that takes longer than `patience` to show what it speaks is taken to claim no name.
pub(super) async fn read(socket: &mut TcpStream, patience: Duration) -> Result<Opening> {
    let (mut bytes, start, mut finding) =
        (Vec::with_capacity(4096), tokio::time::Instant::now(), Finding::Unsure);
    let name = loop {
        let deadline = start + if finding == Finding::Begun { PATIENCE } else { patience };
        match tokio::time::timeout_at(deadline, socket.read_buf(&mut bytes)).await.unwrap_or(Ok(0))? {
            0 if finding == Finding::Unsure => break None,
            count => ensure!(count > 0, "the opening was cut short"),
        }
        finding = examine(&bytes)?;
        if let Finding::Name(name) = finding {
            break name;
        }
        ensure!(bytes.len() < MAX_OPENING, "the opening is too long");
    };
    Ok(Opening { is_tls: bytes.first() == Some(&TLS_HANDSHAKE), bytes, name })
}

fn examine(bytes: &[u8]) -> Result<Finding> {
    if bytes.starts_with(&[TLS_HANDSHAKE, 3]) {
        let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
        while !rest.is_empty() {
            acceptor.read_tls(&mut rest)?;
            if let Some(accepted) = acceptor.accept().map_err(|(error, _)| error)? {
                return Ok(Finding::Name(accepted.client_hello().server_name().and_then(host_name)));
            }
        }
        return Ok(Finding::Begun);
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    Ok(match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {
            let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
            Finding::Name(host.and_then(|host| name_in(host.value)))
        }
        Ok(httparse::Status::Partial) if request.version.is_some() => Finding::Begun,
        Ok(httparse::Status::Partial) => Finding::Unsure,
        Err(_) if bytes == [TLS_HANDSHAKE] => Finding::Unsure,
        Err(error) if request.version.is_some() => return Err(error.into()),
        Err(_) => Finding::Name(None),
    })
}

/// Of a Host header.
pub(super) fn name_in(value: &[u8]) -> Option<String> {
    host_name(str::from_utf8(value).ok()?.split(':').next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_openings() {
        #[expect(deprecated, reason = "it is the provider that the server has")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let config = crate::tls::client()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let (mut client, mut hello) =
            (rustls::ClientConnection::new(config.into(), "a.test".try_into().unwrap()).unwrap(), Vec::new());
        client.write_tls(&mut hello).unwrap();
        assert_eq!(examine(&hello).unwrap(), Finding::Name(Some("a.test".into())));
        hibernal_fuzz::check(&[hello, b"GET / HTTP/1.1\r\nHost: a.test:80\r\n\r\n".into()], |input| {
            // However it is split into packets, it claims the same name.
            if let Ok(Finding::Name(Some(name))) = examine(input) {
                for end in [1, 2, 5, input.len() / 2, input.len() - 1] {
                    let early = examine(&input[..end]).unwrap();
                    assert!(!matches!(early, Finding::Name(other) if other.as_ref() != Some(&name)));
                }
            }
        });
    }

    #[test]
    fn no_part_of_a_request_passes_for_another_protocol() {
        let request = b"GET /a HTTP/1.1\r\nAccept: */*\r\nhOst: A.Test:8080\r\n\r\n";
        assert!((1..request.len()).all(|end| !matches!(examine(&request[..end]), Ok(Finding::Name(_)))));
        assert_eq!(examine(request).unwrap(), Finding::Name(Some("a.test".into())));
        assert_eq!(examine(b"SSH-2.0-OpenSSH_9.2 Debian\r\n").unwrap(), Finding::Name(None));
    }
}
