//! The programs are in `examples/`. This library only compiles the code in the manual.

#![cfg(doctest)]

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/collectives.md")]
struct Collectives;

#[doc = include_str!("../../docs/ray.md")]
struct Ray;

#[doc = include_str!("../../docs/transport.md")]
struct Transport;

#[doc = include_str!("../../docs/weights.md")]
struct Weights;
