//! The hub's HTTP interface: a HEAD request for a file's metadata, and a GET request for its content.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::FetchError;
use super::name::HubName;
use super::options::HubOptions;

const MAX_REDIRECTS: usize = 10;

/// The characters that are escaped in one segment of a URL's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What the hub says of a file.
pub(super) struct FileMetadata {
    pub(super) commit: String,
    /// Identifies its content. For a large file it is the SHA-256 digest.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

/// The bytes of a file from `start` on.
pub(super) struct Download {
    pub(super) start: u64,
    pub(super) bytes: Box<dyn Read>,
}

pub(super) struct Client<'a> {
    options: &'a HubOptions,
    name: &'a HubName,
}

impl<'a> Client<'a> {
    pub(super) fn new(options: &'a HubOptions, name: &'a HubName) -> Self {
        Self { options, name }
    }

    pub(super) fn metadata(&self, file: &str) -> Result<FileMetadata, FetchError> {
        let agent = agent(self.options.metadata_timeout);
        let mut url = self.url(file);
        let mut commit = None;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&agent, Method::HEAD, &url, 0)?;
            commit = commit.or_else(|| header(&response, "x-repo-commit"));
            // A large file is stored on another host, and the redirect to it carries its metadata.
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
            return match (
                commit.filter(|commit| is_safe_file_name(commit)),
                etag.filter(|etag| is_safe_file_name(etag)),
            ) {
                (Some(commit), Some(etag)) => Ok(FileMetadata { commit, etag, size }),
                _ => Err(FetchError::transient("the response has no commit or no etag, so it is not the hub's")),
            };
        }
        Err(FetchError::transient("too many redirects"))
    }

    /// The file from byte `start` on, or all of it if the server does not support ranges.
    pub(super) fn open(&self, file: &str, start: u64) -> Result<Download, FetchError> {
        let agent = agent(self.options.download_timeout);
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
                status => return Err(FetchError::transient(format!("the hub answers {status}"))),
            };
            return Ok(Download { start, bytes: Box::new(response.into_body().into_reader()) });
        }
        Err(FetchError::transient("too many redirects"))
    }

    fn url(&self, file: &str) -> String {
        let escape = |part: &str| utf8_percent_encode(part, ESCAPED).to_string();
        let HubName { owner, repository, revision, .. } = self.name;
        let parts = [owner, repository, "resolve", revision].into_iter().chain(file.split('/'));
        format!("{}/{}", self.options.endpoint.trim_end_matches('/'), parts.map(escape).collect::<Vec<_>>().join("/"))
    }

    fn send(&self, agent: &Agent, method: Method, url: &str, start: u64) -> Result<Response<Body>, FetchError> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = &self.options.token
            && origin(url) == origin(&self.options.endpoint)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request =
            request.body(()).map_err(|error| FetchError::Permanent(format!("cannot ask for {url}: {error}")))?;
        let response =
            agent.run(request).map_err(|error| FetchError::transient(format!("{}: {error}", origin(url))))?;
        let status = response.status();
        let reason = format!("the hub answers {status}");
        match status.as_u16() {
            404 => Err(FetchError::NotFound),
            401 | 403 => Err(FetchError::Permanent(format!(
                "{reason}: check the name, and set HF_TOKEN if the repository is private or gated"
            ))),
            408 | 429 | 500.. => {
                let seconds = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                Err(FetchError::Transient { reason, wait: Duration::from_secs(seconds.unwrap_or(0)) })
            }
            416 | ..=399 => Ok(response),
            _ => Err(FetchError::Permanent(reason)),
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

/// The URL that the response to a request for `url` redirects to, if any.
fn redirect(response: &Response<Body>, url: &str) -> Option<String> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = header(response, "location")?;
    if location.starts_with('/') { Some(format!("{}{location}", origin(url))) } else { Some(location) }
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Whether what the server sent can name a file in the cache.
fn is_safe_file_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
