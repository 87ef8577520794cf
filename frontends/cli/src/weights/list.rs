//! `ray-ascend weights list`.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{HumanBytes, HumanDuration};
use ray_ascend::weights::{self, Listing, Unfinished, WholeVersion};
use ray_ascend::yr::Client;
use serde_json::{Value, json};

pub(super) fn run(client: &Client, name: Option<&str>, as_json: bool) -> Result<()> {
    let all = match name {
        Some(name) => vec![super::listing(client, name)?],
        None => weights::list(client)?,
    };
    let mut out = io::stdout().lock();
    if as_json {
        return Ok(writeln!(out, "{}", Value::from_iter(all.iter().map(to_json)))?);
    }
    if all.is_empty() {
        writeln!(out, "nothing is published in the store at {}", client.worker().address())?;
    }
    for Listing { name, versions, unfinished, .. } in all {
        writeln!(out, "{name}")?;
        for WholeVersion { version, bytes, age, ranks, .. } in versions {
            let age = age.map(|age| format!(", {} old", HumanDuration(age))).unwrap_or_default();
            let trainers = if ranks == 1 { "rank" } else { "ranks" };
            writeln!(
                out,
                "  version {version}: {} from {ranks} {trainers}{age}",
                HumanBytes(bytes)
            )?;
        }
        for Unfinished { version, missing_ranks, .. } in unfinished {
            match &missing_ranks[..] {
                [] => writeln!(out, "  version {version}: being written")?,
                ranks => writeln!(out, "  version {version}: unfinished, lacks ranks {ranks:?}")?,
            }
        }
    }
    Ok(())
}

fn to_json(Listing { name, versions, unfinished, .. }: &Listing) -> Value {
    let whole = versions.iter().map(|WholeVersion { version, bytes, age, ranks, .. }| {
        json!({"version": version, "bytes": bytes, "age_s": age.map(|age| age.as_secs()), "ranks": ranks})
    });
    let unfinished = unfinished
        .iter()
        .map(|one| json!({"version": one.version, "missing_ranks": one.missing_ranks}));
    json!({
        "name": name,
        "versions": Vec::from_iter(versions.iter().map(|one| one.version)),
        "whole": Vec::from_iter(whole),
        "unfinished": Vec::from_iter(unfinished),
    })
}
