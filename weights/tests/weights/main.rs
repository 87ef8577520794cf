//! The engine on the real datasystem, with simulated NPUs.

mod attempts;
mod audiences;
mod casts;
mod clusters;
mod copies;
mod deltas;
mod failures;
mod format;
mod lagging;
mod layouts;
mod lost_hosts;
mod meetings;
mod names;
mod on_device;
mod send;
mod send_processes;
mod support;
mod teams;
mod trials;
mod versions;
mod window;
