//! Groups, transport and weight sync on real Ray and the real datasystem, with simulated NPUs.

mod device_route;
mod full_store;
mod groups;
mod ipc;
mod lifetimes;
mod resharding;
mod shared_clusters;
mod store_limits;
mod support;
mod training;
mod transport;
mod two_nodes;
mod values;
mod visibility;
mod weights;
