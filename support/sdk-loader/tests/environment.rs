//! Setting variables while other threads use the environment.

use std::process::Command;
use std::{env, thread};

use sdk_loader::{set_variable, variable};

#[test]
fn readers_see_whole_values_and_no_writer_loses_one() {
    const ROUNDS: usize = 300;
    let name = |writer: usize, round: usize| format!("ADDED_{writer}_{round}");
    let is_whole = |value: &str| value == "a".repeat(64) || value == "b".repeat(64);
    set_variable("REPLACED", &"a".repeat(64));

    thread::scope(|scope| {
        let writers = [(0, "a"), (1, "b")].map(|(writer, letter)| {
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    set_variable(&name(writer, round), "1");
                    set_variable("REPLACED", &letter.repeat(64));
                }
            })
        });
        for round in 0.. {
            assert!(is_whole(&variable("REPLACED").unwrap()));
            assert_eq!(env::vars_os().filter(|(name, _)| name == "REPLACED").count(), 1);
            if round % 16 == 0 {
                let child = Command::new("printenv").arg("REPLACED").output().unwrap();
                assert!(is_whole(str::from_utf8(&child.stdout).unwrap().trim()));
            }
            if writers.iter().all(|writer| writer.is_finished()) {
                break;
            }
        }
    });
    for round in 0..ROUNDS {
        assert!((0..2).all(|writer| variable(&name(writer, round)).is_some()), "round {round}");
    }
}

#[test]
fn what_cannot_be_a_variable_is_ignored() {
    for (name, value) in [("BAD=NAME", "refused"), ("", "refused"), ("BAD", "refused\0")] {
        set_variable(name, value);
    }
    let entries = Command::new("printenv").output().unwrap().stdout;
    let entries = String::from_utf8_lossy(&entries);
    assert_eq!(entries.lines().find(|entry| entry.ends_with("=refused")), None);
}
