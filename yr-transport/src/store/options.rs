use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use sdk_loader::variable;
use yr_datasystem_sys::yr_connect_options;

use crate::{ErrorKind, Result};

/// The datasystem refuses a timeout that is much shorter than this.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

/// How to reach a worker, for [`ClientOptions::connect`].
///
/// A key that is not given here comes from the datasystem's own variable, such as
/// `DATASYSTEM_ACCESS_KEY`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(super) address: String,
    pub(super) timeout: Duration,
    pub(crate) lease: Duration,
    credentials: Credentials,
}

#[derive(Clone, Default)]
struct Credentials {
    token: String,
    client_public_key: String,
    client_private_key: String,
    server_public_key: String,
    access_key: String,
    secret_key: String,
    tenant_id: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(hidden)")
    }
}

impl ClientOptions {
    /// For the worker at `host:port`. Only a worker on this host shares memory with its clients.
    pub fn new(address: impl ToString) -> Self {
        Self {
            address: address.to_string(),
            timeout: Duration::from_secs(10),
            lease: Duration::from_secs(30),
            credentials: Credentials::default(),
        }
    }

    /// For the worker at `YR_DS_WORKER_HOST` and `YR_DS_WORKER_PORT`, with `YR_DS_TOKEN` if set.
    pub fn from_env() -> Result<Self> {
        let required = |name| {
            variable(name).ok_or_else(|| {
                ErrorKind::Setup.because(format!(
                    "YuanRong datasystem worker env not set: {name} is missing. Set \
                     YR_DS_WORKER_HOST and YR_DS_WORKER_PORT to a running worker; \
                     `ray-ascend store serve` starts one"
                ))
            })
        };
        let host = required("YR_DS_WORKER_HOST")?;
        let port = parse_port("YR_DS_WORKER_PORT", &required("YR_DS_WORKER_PORT")?)?;
        let address = match host.parse() {
            Ok(ip) => SocketAddr::new(ip, port).to_string(),
            Err(_) => format!("{host}:{port}"),
        };
        Ok(Self::new(address).token(variable("YR_DS_TOKEN").unwrap_or_default()))
    }

    /// How long the worker may take over any one request: 10 s by default, and at least 1 s.
    ///
    /// A large object takes several requests. To bound whole calls, use
    /// [`Client::with_deadline`](crate::Client::with_deadline).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
        self
    }

    /// How long this client's objects outlast it if it is killed or frozen: 30 s by default, and
    /// rounded up to whole seconds. On workers with `enable_distributed_master` it is three times
    /// this, and 10 ms for each key.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = Duration::from_secs(whole_seconds(lease).into());
        self
    }

    /// The token, for a worker that checks them.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials.token = token.into();
        self
    }

    /// The keys that sign each request.
    pub fn access_keys(mut self, access: impl Into<String>, secret: impl Into<String>) -> Self {
        self.credentials.access_key = access.into();
        self.credentials.secret_key = secret.into();
        self
    }

    /// The tenant whose objects this client sees.
    pub fn tenant(mut self, id: impl Into<String>) -> Self {
        self.credentials.tenant_id = id.into();
        self
    }

    /// The CurveZMQ keys that encrypt requests.
    pub fn curve_keys(
        mut self,
        client_public: impl Into<String>,
        client_private: impl Into<String>,
        server_public: impl Into<String>,
    ) -> Self {
        self.credentials.client_public_key = client_public.into();
        self.credentials.client_private_key = client_private.into();
        self.credentials.server_public_key = server_public.into();
        self
    }

    /// The result points into `self` and `host`.
    pub(crate) fn to_raw(&self, host: &str, port: u16) -> yr_connect_options {
        let credentials = &self.credentials;
        yr_connect_options {
            host: host.into(),
            port,
            // Shorter than our own deadline, so that we get the datasystem's error and not just
            // silence. Only that error tells a full store from a dead worker.
            timeout_ms: (self.timeout.as_millis() * 4 / 5) as i32,
            token: credentials.token.as_str().into(),
            client_public_key: credentials.client_public_key.as_str().into(),
            client_private_key: credentials.client_private_key.as_str().into(),
            server_public_key: credentials.server_public_key.as_str().into(),
            access_key: credentials.access_key.as_str().into(),
            secret_key: credentials.secret_key.as_str().into(),
            tenant_id: credentials.tenant_id.as_str().into(),
        }
    }
}

/// A time to live as the datasystem takes it. Never 0, which it reads as "for ever".
pub(super) fn whole_seconds(time: Duration) -> u32 {
    u32::try_from(time.as_nanos().div_ceil(1_000_000_000)).unwrap_or(u32::MAX).max(1)
}

pub(crate) fn parse_port(name: &str, value: &str) -> Result<u16> {
    value.parse().ok().filter(|&port| port != 0).ok_or_else(|| {
        ErrorKind::Setup.because(format!("{name} is {value:?}. Set it to a port from 1 to 65535"))
    })
}
