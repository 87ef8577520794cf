//! The attributes of `ray-actor`, which documents them.

mod actor;
mod function;
mod options;
mod signature;

use proc_macro::TokenStream;
use quote::quote;

use self::options::Options;

type Tokens = proc_macro2::TokenStream;

/// Leaves the item in place when it is refused, so that the refusal is the only error.
fn expand(
    options: TokenStream,
    item: TokenStream,
    generate: fn(Options, Tokens) -> syn::Result<Tokens>,
) -> TokenStream {
    let item = Tokens::from(item);
    let generated =
        Options::parse(options.into()).and_then(|options| generate(options, item.clone()));
    let generated = generated.unwrap_or_else(syn::Error::into_compile_error);
    quote!(#item #generated).into()
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(options, item, actor::generate)
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn remote(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(options, item, function::generate)
}
