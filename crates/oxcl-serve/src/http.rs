//! The three pages that HTTP clients can get. Each connection makes one request.

use std::io::{self, BufRead};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use crate::{Site, metrics};

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";

/// Reads one request, which came to the address `own`, and returns the bytes to send back.
/// `on_loopback` is whether the port listens only there.
pub fn answer(input: &mut impl BufRead, site: &Site, own: IpAddr, on_loopback: bool) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    while input.read_until(b'\n', &mut head)? > 0 && !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {}
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let (status, kind, body) = match request.parse(&head) {
        Ok(httparse::Status::Complete(_))
            if on_loopback && site.token.is_none() && names_a_domain(&request) =>
        {
            (
                "403 Forbidden",
                TEXT,
                "this port is on loopback: ask for it as localhost or by its address\n".to_owned(),
            )
        }
        Ok(httparse::Status::Complete(_)) => page(&request, site, own),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            ("431 Request Header Fields Too Large", TEXT, "the request is too long\n".to_owned())
        }
        Err(error) => ("400 Bad Request", TEXT, format!("{error}\n")),
    };
    let extra = match &status[..3] {
        "401" => "WWW-Authenticate: Bearer\r\n",
        "405" => "Allow: GET\r\n",
        _ => "",
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n{extra}\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    Ok((head + &body).into_bytes())
}

fn header<'a>(request: &httparse::Request<'_, 'a>, name: &str) -> Option<&'a [u8]> {
    request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

/// A web page can make its own domain resolve to loopback, and then read the port through a browser on this host.
fn names_a_domain(request: &httparse::Request) -> bool {
    let host = String::from_utf8_lossy(header(request, "host").unwrap_or_default()).to_ascii_lowercase();
    let name = host.split(':').next().unwrap_or_default();
    name.contains('.') && name.parse::<IpAddr>().is_err() && !name.ends_with(".localhost")
}

fn page(request: &httparse::Request, site: &Site, own: IpAddr) -> (&'static str, &'static str, String) {
    let token =
        header(request, "authorization").and_then(|value| str::from_utf8(value).ok()?.split_once(' '));
    let token =
        token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    match request.path.and_then(|path| path.split('?').next()) {
        _ if !site.admits(token) => {
            ("401 Unauthorized", TEXT, "the job has a secret: send its token as a bearer token\n".to_owned())
        }
        _ if request.method != Some("GET") => {
            ("405 Method Not Allowed", TEXT, "only GET is served\n".to_owned())
        }
        Some("/metrics") => ("200 OK", METRICS, metrics::page(&(site.dump)())),
        Some("/dump") => ("200 OK", JSON, (site.dump)().to_json()),
        Some("/targets") => ("200 OK", JSON, targets(site, own)),
        _ => ("404 Not Found", TEXT, "the pages are /metrics, /targets and /dump\n".to_owned()),
    }
}

/// All ranks, in the form of Prometheus's HTTP service discovery.
fn targets(site: &Site, own: IpAddr) -> String {
    let endpoints = site.known_endpoints().into_iter();
    let addresses =
        endpoints.map(|at| SocketAddr::new(at.host.unwrap_or(own.to_canonical()), at.port).to_string());
    json!([{ "targets": addresses.collect::<Vec<_>>() }]).to_string()
}
