//! `#[actor]`.

use quote::{format_ident, quote};
use syn::spanned::Spanned;
use syn::{Error, Ident, ImplItem, ImplItemFn, ItemImpl, Result, Type};

use crate::Tokens;
use crate::options::Options;
use crate::signature::{Signature, allowances, docs};

struct Actor<'a> {
    ray: &'a Tokens,
    name: &'a Ident,
    handle: Ident,
    concurrency: u16,
}

pub(crate) fn generate(options: Options, item: Tokens) -> Result<Tokens> {
    let block: ItemImpl = syn::parse2(item).map_err(|error| {
        Error::new(error.span(), format!("`#[actor]` goes on an `impl` block: {error}"))
    })?;
    let name = match &*block.self_ty {
        Type::Path(path) if block.trait_.is_none() => path.path.get_ident(),
        _ => None,
    };
    let problem = "an actor needs `impl Name`, with no trait, path or generics";
    let name = name.ok_or_else(|| Error::new(block.self_ty.span(), problem))?;
    let handle = format_ident!("{name}Handle");
    let concurrency = options.concurrency.map(|given| given.base10_parse::<std::num::NonZeroU16>());
    let problem = "`concurrency` is the number of calls that run at once, from 1 to 65535";
    let concurrency = concurrency.transpose().map_err(|error| Error::new(error.span(), problem))?;
    let concurrency = concurrency.map_or(1, u16::from);
    let actor = Actor { ray: &options.ray, name, handle, concurrency };

    let functions = block.items.iter().filter_map(|item| match item {
        ImplItem::Fn(function) => Some(function),
        _ => None,
    });
    let problem =
        "an actor needs `fn new`, which takes no `self` and returns `Self` or a `Result` of it";
    let constructor = functions
        .clone()
        .find(|function| function.sig.ident == "new" && function.sig.receiver().is_none());
    let constructor = constructor.ok_or_else(|| Error::new(name.span(), problem))?;

    let mut generated = actor.handle();
    generated.extend(actor.constructor(constructor)?);
    for method in functions.filter(|function| function.sig.receiver().is_some()) {
        generated.extend(actor.method(method)?);
    }
    Ok(generated)
}

impl Actor<'_> {
    fn handle(&self) -> Tokens {
        let Self { ray, name, handle, .. } = self;
        let allow = allowances();
        let serde = quote!(#ray::__private::serde);
        let summary = format!(
            "Calls a remote `{name}`. Each call returns at once, with a ref to its result."
        );
        quote! {
            #[doc = #summary]
            #allow
            #[derive(Clone, Debug)]
            pub struct #handle(#ray::ActorHandle);

            impl #ray::TypedHandle for #handle {
                fn from_untyped(actor: #ray::ActorHandle) -> Self {
                    Self(actor)
                }

                fn untyped(&self) -> &#ray::ActorHandle {
                    &self.0
                }
            }

            impl ::std::ops::Deref for #handle {
                type Target = #ray::ActorHandle;

                fn deref(&self) -> &Self::Target {
                    &self.0
                }
            }

            impl #serde::Serialize for #handle {
                fn serialize<S: #serde::Serializer>(&self, to: S) -> ::std::result::Result<S::Ok, S::Error> {
                    #serde::Serialize::serialize(&self.0, to)
                }
            }

            impl<'de> #serde::Deserialize<'de> for #handle {
                fn deserialize<D: #serde::Deserializer<'de>>(from: D) -> ::std::result::Result<Self, D::Error> {
                    #serde::Deserialize::deserialize(from).map(Self)
                }
            }
        }
    }

    fn constructor(&self, function: &ImplItemFn) -> Result<Tokens> {
        let Self { ray, name, handle, concurrency } = self;
        let signature = Signature::parse(ray, &function.sig)?;
        let (parameters, arguments) = (signature.parameters(), signature.arguments());
        let (full_name, lock, allow) = (self.full_name(function), self.lock(), allowances());

        let invoke = signature.invoke(&quote!(), &quote!(#name::new), &quote!());
        let body = quote!(#invoke call.become_actor(<#lock>::new(output)));
        let entry = signature.register(&full_name, &quote!(Constructor), &body);
        Ok(quote! {
            #allow
            impl #name {
                /// Prepares an actor from the arguments of `new`, which `spawn` then starts.
                pub fn remote(#parameters) -> #ray::Remote<#handle> {
                    #ray::__private::actor(#full_name, #arguments, #concurrency)
                }
            }

            #entry
        })
    }

    fn method(&self, function: &ImplItemFn) -> Result<Tokens> {
        let Self { ray, name, handle, concurrency } = self;
        let signature = Signature::parse(ray, &function.sig)?;
        let (method, output) = (&function.sig.ident, &signature.output);
        let (parameters, arguments) = (signature.parameters(), signature.arguments());
        let (full_name, lock, allow) = (self.full_name(function), self.lock(), allowances());

        let is_mutable = match function.sig.receiver() {
            Some(receiver) if receiver.reference.is_some() => receiver.mutability.is_some(),
            _ => {
                return Err(Error::new(
                    method.span(),
                    "a remote method takes `&self` or `&mut self`",
                ));
            }
        };
        let (acquire, borrow) = match (concurrency, is_mutable) {
            (1, _) => (quote!(lock), quote!(&mut)),
            (_, true) => (quote!(write), quote!(&mut)),
            (_, false) => (quote!(read), quote!(&)),
        };
        let prepare = quote!(let actor = #borrow *call.actor::<#lock>()?.#acquire(););
        let invoke = signature.invoke(&prepare, &quote!(#name::#method), &quote!(actor,));
        let entry =
            signature.register(&full_name, &quote!(Method), &quote!(#invoke call.reply(output)));

        let docs = docs(&function.attrs);
        let conditions = function.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        let conditions = quote!(#(#conditions)*);
        Ok(quote! {
            #conditions
            #allow
            impl #handle {
                #docs
                pub fn #method(&self, #parameters) -> #ray::ObjectRef<#output> {
                    #ray::__private::method(&self.0, #full_name, #arguments)
                }
            }

            #conditions
            #entry
        })
    }

    fn full_name(&self, function: &ImplItemFn) -> Tokens {
        let (name, function) = (self.name, &function.sig.ident);
        quote!(concat!(module_path!(), "::", stringify!(#name), "::", stringify!(#function)))
    }

    /// Only an actor that runs calls at once needs to be `Sync`.
    fn lock(&self) -> Tokens {
        let Self { ray, name, concurrency, .. } = self;
        match concurrency {
            1 => quote!(#ray::__private::Mutex<#name>),
            _ => quote!(#ray::__private::RwLock<#name>),
        }
    }
}
