//! Groups, transport and weight sync on real Ray and the real datasystem, with simulated NPUs.

mod device_route;
mod groups;
mod resharding;
mod shared_clusters;
mod store_limits;
mod support;
mod training;
mod transport;
mod two_nodes;
mod weights;
