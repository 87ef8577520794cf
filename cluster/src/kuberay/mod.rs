//! Checks, mends and writes KubeRay manifests.
//!
//! ```
//! let manifest = r#"
//! kind: RayCluster
//! spec:
//!   workerGroupSpecs:
//!     - rayStartParams:
//!         resources: '{"NPU": 1}'
//! "#;
//! let report = ray_ascend_cluster::kuberay::check(manifest.as_bytes())?;
//! assert_eq!(report.findings[0].line, 6);
//! assert!(ray_ascend_cluster::kuberay::check(&report.mended[..])?.findings.is_empty());
//! # Ok::<(), ray_ascend_cluster::kuberay::Error>(())
//! ```
//!
#![doc = include_str!("rules.md")]

// A check has three steps:
// 1. `source` and `yaml` turn the input into a tree whose nodes know their place in the text.
// 2. `objects` runs the rules on each Ray object. They record faults and edits in a `Review`.
// 3. The edited text is reviewed again, and edits that did not do what they should are dropped.

mod capacity;
mod command;
mod curly;
mod devices;
mod flags;
mod generate;
mod group;
mod job;
mod kinds;
mod limits;
mod objects;
mod operator;
mod parameters;
mod resource_map;
mod resources;
mod review;
mod serve;
mod shell;
mod source;
mod spelling;
mod strings;
mod yaml;

use std::io::{self, Read};

pub use generate::ClusterOptions;
use review::Review;
use source::Source;
use yaml::Stream;

/// Why a manifest could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input failed, is empty, or has more than one check can hold.
    #[error("cannot read the manifest: {0}")]
    Read(io::Error),
    /// The input is not YAML or JSON, or it has too many nodes.
    #[error("line {line}, column {column}: {problem}")]
    #[non_exhaustive]
    Syntax {
        /// The line, from 1.
        line: usize,
        /// The character in that line, from 1.
        column: usize,
        /// What is wrong there.
        problem: String,
    },
    /// One of the [`ClusterOptions`] has a value that Kubernetes or Ray would refuse.
    #[error("{0}")]
    Invalid(String),
}

/// A fault in a manifest.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The line, from 1.
    pub line: usize,
    /// What will go wrong, and what to write instead.
    pub message: String,
    /// Whether [`Report::mended`] is free of it. The others need a person's choice.
    pub fixable: bool,
}

/// What [`check`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// How many Ray objects the input holds. Other kinds are passed over.
    pub objects: usize,
    /// The faults, in the order of their lines.
    pub findings: Vec<Finding>,
    /// The input, in its own encoding, with only the fixable faults changed.
    pub mended: Vec<u8>,
}

/// Checks each RayCluster, RayJob, RayCronJob and RayService in up to 64 MiB of YAML or JSON.
pub fn check(manifest: impl Read) -> Result<Report, Error> {
    let source = Source::read(manifest).map_err(Error::Read)?;
    let review = review(&source)?;
    let mut line = source.line_counter();
    let findings = review.faults.into_iter().map(|((at, message), fixable)| Finding {
        line: line(at),
        message,
        fixable,
    });
    let (findings, mended) = (findings.collect(), source.with_edits(&review.edits));
    Ok(Report { objects: review.objects, findings, mended })
}

/// A review whose edits are known to work. It parses again rather than hold two trees at once.
fn review(source: &Source) -> Result<Review<'_>, Error> {
    let text = source.text.as_str();
    let mut curly_quote_error = None;
    let mut attempt = |may_change_shared| {
        let stream = yaml::parse(text, 0).or_else(|error| {
            curly_quote_error = Some(error.clone());
            yaml::parse_as(text, &curly::blank_values(text).ok_or(error)?, 0)
        });
        review_stream(text, stream.map_err(|error| source.explain(error))?, may_change_shared)
    };
    // A change below an anchor reaches all of its aliases. If that harms one, make no such change.
    let first = attempt(true)?;
    if edits_work(&first) {
        return Ok(first);
    }
    let first = first.without_edits();
    let second = attempt(false)?;
    match curly_quote_error {
        _ if edits_work(&second) => Ok(second),
        Some(error) => Err(source.explain(error)),
        None => Ok(first),
    }
}

fn review_stream(text: &str, stream: Stream, may_change_shared: bool) -> Result<Review<'_>, Error> {
    let protected = if may_change_shared { Vec::new() } else { stream.shared };
    let mut review = Review::new(text, protected, stream.nodes);
    objects::review(&mut review, &stream.documents);
    match review.exceeded.take() {
        Some(limit) => Err(Error::Read(io::Error::other(format!("it has {limit}. Split it")))),
        None => Ok(review),
    }
}

/// Whether the edited text parses, has no new fault, and makes each group declare what it should.
fn edits_work(review: &Review) -> bool {
    if review.edits.is_empty() && !review.text.contains(curly::is_quote) {
        return true;
    }
    let mended = review.edits.apply(review.text);
    let Ok(stream) = yaml::parse(&mended, 0) else { return false };
    let left = review.faults.values().filter(|&&fixable| !fixable).count();
    review_stream(&mended, stream, true)
        .is_ok_and(|again| again.declared == review.intended && again.faults.len() <= left)
}
