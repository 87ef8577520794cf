//! What the workers keep in etcd, read and written through etcd's JSON gateway.

use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Names the worker that keeps the index. The datasystem writes it once, and never again.
const MASTER: &str = "/datasystem/master_address";
/// Each worker has a key here, which ends with its address, for as long as it renews a lease.
const MEMBERS: &str = "/datasystem/cluster/";
/// The first key after those.
const END_OF_MEMBERS: &str = "/datasystem/cluster0";
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Etcd {
    addresses: String,
    agent: ureq::Agent,
}

/// The cluster, as etcd knows it.
#[derive(Debug)]
pub(super) struct Roll {
    pub(super) master: Option<SocketAddr>,
    /// Of the master's key. It is 0 if there is none.
    revision: String,
    pub(super) members: Vec<Member>,
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) address: SocketAddr,
    /// Its time, state and host's id, with semicolons between.
    pub(super) entry: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(default)]
    kvs: Vec<Pair>,
}

/// The key and the value are in base64.
#[derive(Deserialize)]
struct Pair {
    key: String,
    #[serde(default)]
    value: String,
    mod_revision: String,
}

impl Etcd {
    /// `addresses` has commas between etcd's members.
    pub(super) fn at(addresses: &str) -> Self {
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(TIMEOUT));
        Self { addresses: addresses.to_owned(), agent: config.build().into() }
    }

    pub(super) fn roll(&self) -> Result<Roll, ureq::Error> {
        let members = json!({ "key": encode(MEMBERS), "range_end": encode(END_OF_MEMBERS) });
        let members = self.ask::<Range>("range", &members)?.kvs.into_iter().filter_map(|pair| {
            let address = decode(&pair.key)?.strip_prefix(MEMBERS)?.parse().ok()?;
            Some(Member { address, entry: decode(&pair.value)? })
        });
        let master = self.ask::<Range>("range", &json!({ "key": encode(MASTER) }))?.kvs.pop();
        Ok(Roll {
            members: members.collect(),
            master: master.as_ref().and_then(|pair| decode(&pair.value)?.parse().ok()),
            revision: master.map_or_else(|| "0".to_owned(), |pair| pair.mod_revision),
        })
    }

    /// Says whether it has, which it does not if another was named since `seen`.
    pub(super) fn name_master(&self, seen: &Roll, master: SocketAddr) -> Result<bool, ureq::Error> {
        let (key, value) = (encode(MASTER), encode(&master.to_string()));
        let transaction = json!({
            "compare": [{ "key": key, "target": "MOD", "mod_revision": seen.revision }],
            "success": [{ "request_put": { "key": key, "value": value } }],
        });
        Ok(self.ask::<Value>("txn", &transaction)?["succeeded"] == true)
    }

    /// Gives the first answer that a member has, or the last one's error.
    fn ask<T: DeserializeOwned>(&self, call: &str, request: &Value) -> Result<T, ureq::Error> {
        let ask = |address: &str| {
            let url = format!("http://{}/v3/kv/{call}", address.trim());
            let answer =
                self.agent.post(url).send(request.to_string())?.body_mut().read_to_vec()?;
            serde_json::from_slice(&answer).map_err(|error| ureq::Error::Io(error.into()))
        };
        let members = self.addresses.split(',');
        members.fold(Err(ureq::Error::HostNotFound), |answer, next| answer.or_else(|_| ask(next)))
    }
}

/// Whether etcd will never answer us, because its gateway is off or wants a password.
pub(super) fn is_refusal(error: &ureq::Error) -> bool {
    matches!(error, ureq::Error::StatusCode(400..500))
}

fn encode(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

fn decode(base64: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(base64).ok()?).ok()
}
