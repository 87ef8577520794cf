"""Times each feature through each interface, beside its peer. `cargo xtask speeds` runs it."""
