//! The two requests that the hub is sent: what a file is, and its bytes.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Fault;
use super::name::Name;
use super::settings::Settings;

const MAX_REDIRECTS: usize = 10;

/// What is escaped in one part of a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What the hub says of a file.
pub(super) struct Listing {
    pub(super) commit: String,
    /// Names its content. For a large file it is the SHA-256 digest.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

/// The bytes of a file from `start` on.
pub(super) struct Stream {
    pub(super) start: u64,
    pub(super) bytes: Box<dyn Read>,
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    name: &'a Name,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings, name: &'a Name) -> Self {
        Self { settings, name }
    }

    pub(super) fn list(&self, file: &str) -> Result<Listing, Fault> {
        let agent = agent(self.settings.question_timeout);
        let mut url = self.url(file);
        let mut commit = None;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&agent, Method::HEAD, &url, 0)?;
            commit = commit.or_else(|| header(&response, "x-repo-commit"));
            // A large file lies on another host, and the redirect to it says all about it.
            let mut etag = header(&response, "x-linked-etag");
            let mut size = header(&response, "x-linked-size");
            match redirect(&response, &url) {
                Some(next) if commit.is_none() || etag.is_none() || size.is_none() => {
                    url = next;
                    continue;
                }
                Some(_) => {}
                None => {
                    etag = etag.or_else(|| header(&response, "etag"));
                    size = size.or_else(|| header(&response, "content-length"));
                }
            }
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
            let size = size.and_then(|size| size.parse().ok());
            return match (commit.filter(|commit| is_plain(commit)), etag.filter(|etag| is_plain(etag))) {
                (Some(commit), Some(etag)) => Ok(Listing { commit, etag, size }),
                _ => Err(Fault::passing("the answer names no commit or no content, so it is not the hub's")),
            };
        }
        Err(Fault::passing("too many redirects"))
    }

    /// The file from byte `start` on, or all of it if the server sends no parts.
    pub(super) fn open(&self, file: &str, start: u64) -> Result<Stream, Fault> {
        let agent = agent(self.settings.download_timeout);
        let mut url = self.url(file);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&agent, Method::GET, &url, start)?;
            if let Some(next) = redirect(&response, &url) {
                url = next;
                continue;
            }
            let range = header(&response, "content-range").unwrap_or_default();
            let start = match response.status() {
                StatusCode::OK => 0,
                StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {start}-")) => start,
                _ if start > 0 => return self.open(file, 0),
                status => return Err(Fault::passing(format!("the hub answers {status}"))),
            };
            return Ok(Stream { start, bytes: Box::new(response.into_body().into_reader()) });
        }
        Err(Fault::passing("too many redirects"))
    }

    fn url(&self, file: &str) -> String {
        let escape = |part: &str| utf8_percent_encode(part, ESCAPED).to_string();
        let Name { owner, repository, revision, .. } = self.name;
        let parts = [owner, repository, "resolve", revision].into_iter().chain(file.split('/'));
        format!("{}/{}", self.settings.endpoint, parts.map(escape).collect::<Vec<_>>().join("/"))
    }

    fn send(&self, agent: &Agent, method: Method, url: &str, start: u64) -> Result<Response<Body>, Fault> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = &self.settings.token
            && origin(url) == origin(&self.settings.endpoint)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.body(()).map_err(|error| Fault::Lasting(format!("cannot ask for {url}: {error}")))?;
        let response = agent.run(request).map_err(|error| Fault::passing(format!("{}: {error}", origin(url))))?;
        let status = response.status();
        let reason = format!("the hub answers {status}");
        match status.as_u16() {
            404 => Err(Fault::Missing),
            401 | 403 => Err(Fault::Lasting(format!(
                "{reason}: check the name, and set HF_TOKEN if the repository is private or gated"
            ))),
            408 | 429 | 500.. => {
                let seconds = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                Err(Fault::Passing { reason, wait: Duration::from_secs(seconds.unwrap_or(0)) })
            }
            416 | ..=399 => Ok(response),
            _ => Err(Fault::Lasting(reason)),
        }
    }
}

/// An agent that leaves redirects and statuses to its caller, and gives up after `timeout` of silence.
fn agent(timeout: Duration) -> Agent {
    #[allow(deprecated, reason = "the provider with post-quantum key exchange takes minutes to build")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build();
    Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("ferrule/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout))
        .timeout_per_write(Some(timeout))
        .build()
        .into()
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

/// Where the answer to a request for `url` sends its client, if anywhere.
fn redirect(response: &Response<Body>, url: &str) -> Option<String> {
    let location = header(response, "location").filter(|_| response.status().is_redirection())?;
    if location.starts_with('/') { Some(format!("{}{location}", origin(url))) } else { Some(location) }
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Whether what the server sent can name a file in the cache.
fn is_plain(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
