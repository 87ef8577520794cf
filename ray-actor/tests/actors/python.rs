//! Failed refs that cross between Python and Rust, where no mark of ours tells them from values.

use std::process::Command;

use ray_actor::{ErrorKind, PythonActor, actor};
use serde_bytes::ByteBuf;
use testkit::PATIENCE;

use crate::support::ray;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/actors");

struct Joiner(ByteBuf);

#[actor]
impl Joiner {
    fn new(start: ByteBuf) -> Self {
        Self(start)
    }

    fn join(&self, middle: ByteBuf, end: ByteBuf) -> ByteBuf {
        ByteBuf::from([&self.0[..], &middle, &end].concat())
    }
}

/// Runs one check of `failed_refs.py` in a Python driver.
fn check_in_python(check: &str) {
    let (ray, sdk) = (ray(), ray_sys::SDK.find().unwrap());
    let mut python = Command::new(sdk.root.ancestors().nth(4).unwrap().join("bin/python3"));
    python.args(["-B", "-c", "import failed_refs; failed_refs.main()"]).current_dir(FOLDER);
    python.args([check, ray.address(), &ray.python_job_config().unwrap()]);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_kind_of_failed_ref_fails_the_call_and_spares_the_actor() {
    check_in_python("failures");
}

#[test]
fn bytes_arrive_even_if_they_look_like_an_error() {
    check_in_python("lookalikes");
}

#[test]
fn the_error_of_a_restarting_python_actor_is_no_result() {
    let actor = PythonActor::remote("failed_refs", "Mortal", ()).max_restarts(1);
    let actor = actor.env("PYTHONPATH", FOLDER).env("PYTHONDONTWRITEBYTECODE", "1");
    let actor = actor.spawn(ray()).unwrap();
    let bytes = ByteBuf::from(*b"\xc1rs1!\x01 only bytes");
    assert_eq!(actor.call::<ByteBuf>("echo", (&bytes,)).get_timeout(PATIENCE).unwrap(), bytes);
    let error = actor.call::<ByteBuf>("die", ()).get_timeout(PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ActorDied, "{error}");
}
