//! What stands in an attribute's parentheses.

use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::{LitInt, Path, Result};

use crate::Tokens;

pub(crate) struct Options {
    /// The path of `ray-actor`, in the user's crate.
    pub(crate) ray: Tokens,
    pub(crate) concurrency: Option<LitInt>,
}

impl Options {
    pub(crate) fn parse(tokens: Tokens) -> Result<Self> {
        let mut options = Self { ray: quote!(::ray_actor), concurrency: None };
        let parser = syn::meta::parser(|option| {
            if option.path.is_ident("crate") {
                options.ray = option.value()?.parse::<Path>()?.into_token_stream();
            } else if option.path.is_ident("concurrency") {
                options.concurrency = Some(option.value()?.parse()?);
            } else {
                return Err(option.error("the options are `concurrency = N` and `crate = path`"));
            }
            Ok(())
        });
        parser.parse2(tokens)?;
        Ok(options)
    }
}
