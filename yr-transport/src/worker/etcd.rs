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

pub(super) type Answer<T> = Result<T, ureq::Error>;

#[derive(Debug)]
pub(super) struct Etcd {
    addresses: String,
    agent: ureq::Agent,
}

/// One worker's time as the master. Naming the same worker again begins another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub(super) master: SocketAddr,
    revision: String,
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

    pub(super) fn term(&self) -> Answer<Option<Term>> {
        let term = |Pair { value, mod_revision, .. }| {
            Some(Term { master: decode(&value)?.parse().ok()?, revision: mod_revision })
        };
        Ok(self.get(MASTER, "")?.pop().and_then(term))
    }

    /// Gives `None` if another term has begun since `last`.
    pub(super) fn begin_term(
        &self,
        last: Option<&Term>,
        master: SocketAddr,
    ) -> Answer<Option<Term>> {
        let (key, value) = (encode(MASTER), encode(&master.to_string()));
        let revision = last.map_or("0", |last| &last.revision);
        let transaction = json!({
            "compare": [{ "key": key, "target": "MOD", "mod_revision": revision }],
            "success": [{ "request_put": { "key": key, "value": value } }],
        });
        let answer: Value = self.ask("txn", &transaction)?;
        let revision =
            answer["header"]["revision"].as_str().filter(|_| answer["succeeded"] == true);
        Ok(revision.map(|revision| Term { master, revision: revision.to_owned() }))
    }

    pub(super) fn members(&self) -> Answer<Vec<Member>> {
        let member = |Pair { key, value, .. }| {
            let address = decode(&key)?.strip_prefix(MEMBERS)?.parse().ok()?;
            Some(Member { address, entry: decode(&value)? })
        };
        Ok(self.get(MEMBERS, END_OF_MEMBERS)?.into_iter().filter_map(member).collect())
    }

    pub(super) fn has_member(&self, worker: SocketAddr) -> Answer<bool> {
        Ok(!self.get(&format!("{MEMBERS}{worker}"), "")?.is_empty())
    }

    /// With an empty `end`, it takes only `key`.
    fn get(&self, key: &str, end: &str) -> Answer<Vec<Pair>> {
        let range = json!({ "key": encode(key), "range_end": encode(end) });
        Ok(self.ask::<Range>("range", &range)?.kvs)
    }

    /// Gives the first answer that a member has, or the last one's error.
    fn ask<T: DeserializeOwned>(&self, call: &str, request: &Value) -> Answer<T> {
        let ask = |address: &str| {
            let url = format!("http://{}/v3/kv/{call}", address.trim());
            let answer =
                self.agent.post(url).send(request.to_string())?.body_mut().read_to_vec()?;
            serde_json::from_slice(&answer).map_err(|error| ureq::Error::Io(error.into()))
        };
        let mut answer = Err(ureq::Error::HostNotFound);
        for member in self.addresses.split(',') {
            answer = answer.or_else(|_| ask(member));
        }
        answer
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
