//! The attributes of `ray-actor`, for crates that reach it through `ray-ascend`.

use proc_macro::TokenStream;

/// Makes an `impl` block an actor. It is `ray_actor::actor`, which has the rules.
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    forward("actor", &options, item)
}

/// Makes a function remote. It is `ray_actor::remote`, which has the rules.
#[proc_macro_attribute]
pub fn remote(options: TokenStream, item: TokenStream) -> TokenStream {
    forward("remote", &options, item)
}

fn forward(name: &str, options: &TokenStream, item: TokenStream) -> TokenStream {
    let attribute =
        format!("#[::ray_ascend::__private::{name}(crate = ::ray_ascend::ray, {options})]");
    attribute.parse::<TokenStream>().into_iter().chain([item]).collect()
}
