//! Publish and pull on the real datasystem, with simulated NPUs.

mod clusters;
mod copies;
mod deltas;
mod failures;
mod format;
mod layouts;
mod on_device;
mod support;
mod versions;
