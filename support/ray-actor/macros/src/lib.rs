//! The attributes of `ray-actor`, which documents them.

mod actor;
mod function;
mod signature;

use proc_macro::TokenStream;
use quote::quote;

type Tokens = proc_macro2::TokenStream;

/// Leaves the item in place when it is refused, so that the refusal is the only error.
fn expand(item: TokenStream, generate: impl FnOnce(Tokens) -> syn::Result<Tokens>) -> TokenStream {
    let item = Tokens::from(item);
    let generated = generate(item.clone()).unwrap_or_else(syn::Error::into_compile_error);
    quote!(#item #generated).into()
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| actor::generate(&quote!(::ray_actor), options.into(), item))
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn remote(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| function::generate(&quote!(::ray_actor), options.into(), item))
}

/// Makes an `impl` block an actor: `ray_actor::actor`, for crates that depend on `ray-ascend`.
#[proc_macro_attribute]
pub fn reexported_actor(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| actor::generate(&quote!(::ray_ascend::ray), options.into(), item))
}

/// Makes a function remote: `ray_actor::remote`, for crates that depend on `ray-ascend`.
#[proc_macro_attribute]
pub fn reexported_remote(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| function::generate(&quote!(::ray_ascend::ray), options.into(), item))
}
