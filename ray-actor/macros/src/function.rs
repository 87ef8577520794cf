//! `#[remote]`.

use quote::quote;
use syn::{Error, ItemFn, Result};

use crate::Tokens;
use crate::options::Options;
use crate::signature::{Signature, allowances};

pub(crate) fn generate(options: Options, item: Tokens) -> Result<Tokens> {
    if let Some(given) = options.concurrency {
        return Err(Error::new(given.span(), "only an actor has a concurrency; remove it"));
    }
    let ray = &options.ray;
    let ItemFn { vis, sig, .. } = syn::parse2(item).map_err(|error| {
        Error::new(error.span(), format!("`#[remote]` goes on a function: {error}"))
    })?;
    if sig.receiver().is_some() {
        let problem = "a method can't be `#[remote]`; put `#[actor]` on its `impl` block";
        return Err(Error::new(sig.ident.span(), problem));
    }
    let signature = Signature::parse(ray, &sig)?;
    let (function, output, allow) = (&sig.ident, &signature.output, allowances());
    let (parameters, arguments) = (signature.parameters(), signature.arguments());

    let name = quote!(concat!(module_path!(), "::", stringify!(#function)));
    let invoke = signature.invoke(&quote!(), &quote!(#function), &quote!());
    let entry = signature.register(&name, &quote!(Function), &quote!(#invoke call.reply(output)));
    let summary = format!("Makes remote calls of [`{function}()`].");
    // A type may share a function's name, which gives `function::remote(..)`.
    Ok(quote! {
        #[doc = #summary]
        #[allow(non_camel_case_types)]
        #[derive(Debug)]
        #vis enum #function {}

        #allow
        impl #function {
            /// Prepares a call, which `submit` or `run_in` then starts.
            pub fn remote(#parameters) -> #ray::Remote<#ray::ObjectRef<#output>> {
                #ray::__private::function(#name, #arguments)
            }
        }

        #entry
    })
}
