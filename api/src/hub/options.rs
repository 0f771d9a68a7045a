//! The hub client's options, and the environment variables that give their defaults.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 10;

/// Where and how models are downloaded. The defaults come from the environment, as in the hub's other clients.
///
/// ```
/// let mut options = ferrule_api::hub::HubOptions::default();
/// # let folder = tempfile::tempdir().unwrap();
/// options.cache_dir = folder.path().into();
/// options.offline = true;
/// assert!(options.download("hf:owner/not-in-the-cache", |_| ()).is_err());
/// ```
// It is not `Debug`, which would put the token into logs.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The hub's URL. The default is `HF_ENDPOINT`, else the public hub.
    pub endpoint: String,
    /// The access token, which is sent to the endpoint only. The default is `HF_TOKEN`, else the content of the file
    /// `HF_TOKEN_PATH`, else of `token` in `HF_HOME`.
    pub token: Option<String>,
    /// The cache's folder. The default is `HF_HUB_CACHE`, else `hub` in `HF_HOME`.
    pub cache_dir: PathBuf,
    /// Whether to use the cache alone. The default is `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// How long the hub may be silent when it is asked about a file. The default is `HF_HUB_ETAG_TIMEOUT`, else 10 s.
    pub metadata_timeout: Duration,
    /// How long it may be silent while it sends a file. The default is `HF_HUB_DOWNLOAD_TIMEOUT`, else 10 s.
    pub download_timeout: Duration,
}

impl Default for HubOptions {
    fn default() -> Self {
        let user_cache =
            env_path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = env_path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));
        let cache = env_path("HF_HUB_CACHE").or_else(|| env_path("HUGGINGFACE_HUB_CACHE"));
        let token_file = env_path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = env_text("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let endpoint = env_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let offline = env_text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Self {
            endpoint,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache_dir: cache.unwrap_or_else(|| home.join("hub")),
            offline: ["1", "on", "true", "yes"].contains(&offline.as_str()),
            metadata_timeout: env_timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: env_timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn env_text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn env_path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn env_timeout(variable: &str) -> Duration {
    let seconds = env_text(variable).and_then(|value| value.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
}
