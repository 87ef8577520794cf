//! Both ends of one remote call, from the function's signature.

use quote::{ToTokens, format_ident, quote};
use syn::spanned::Spanned;
use syn::{Error, FnArg, GenericArgument, Ident, Pat, PathArguments, Result, ReturnType, Type};

use crate::Tokens;

pub(crate) struct Signature {
    /// The path of `ray-actor`.
    ray: Tokens,
    parameters: Vec<Parameter>,
    /// What the caller gets: the `T` of a `Result<T, E>`, or else the whole return type.
    pub(crate) output: Tokens,
    is_fallible: bool,
    /// If so, its error can only be printed.
    returns_a_borrow: bool,
}

struct Parameter {
    name: Ident,
    /// The type that travels, which for a reference is its owned form.
    owned: Tokens,
    is_borrowed: bool,
    /// The `T` of a list of refs.
    listed: Option<Tokens>,
}

impl Signature {
    pub(crate) fn parse(ray: &Tokens, signature: &syn::Signature) -> Result<Self> {
        let typed = signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(typed) => Some(typed),
            FnArg::Receiver(_) => None,
        });
        let is_plain = signature.generics.params.is_empty()
            && !typed.clone().any(|typed| matches!(*typed.ty, Type::ImplTrait(_)))
            && signature.asyncness.is_none()
            && signature.unsafety.is_none();
        if !is_plain {
            let problem = "a remote function can't be generic, async or unsafe; \
                           put helpers in another `impl` block";
            return Err(Error::new(signature.span(), problem));
        }
        let parameters = typed.enumerate().map(Parameter::parse).collect::<Result<_>>()?;
        let (output, is_fallible) = match &signature.output {
            ReturnType::Default => (quote!(()), false),
            ReturnType::Type(_, whole) if matches!(**whole, Type::Reference(_)) => {
                let problem = "a reference can't leave its process; return an owned value";
                return Err(Error::new(whole.span(), problem));
            }
            ReturnType::Type(_, whole) => {
                success_type(whole).map_or((quote!(#whole), false), |ok| (ok, true))
            }
        };
        let returns_a_borrow = borrows(signature.output.to_token_stream());
        Ok(Self { ray: ray.clone(), parameters, output, is_fallible, returns_a_borrow })
    }

    /// The caller's parameter list.
    pub(crate) fn parameters(&self) -> Tokens {
        let ray = &self.ray;
        let each =
            self.parameters.iter().map(|Parameter { name, owned, listed, .. }| match listed {
                None => quote!(#name: impl #ray::Arg<#owned>),
                Some(value) => quote! {
                    #name: impl ::std::iter::IntoIterator<
                        Item = impl ::std::borrow::Borrow<#ray::ObjectRef<#value>>,
                    >
                },
            });
        quote!(#(#each),*)
    }

    /// The caller's parameters, as one value.
    pub(crate) fn arguments(&self) -> Tokens {
        let ray = &self.ray;
        let each = self.parameters.iter().map(|Parameter { name, listed, .. }| match listed {
            None => quote!(#ray::Arg::into_argument(#name)),
            Some(value) => quote!(#ray::__private::refs::<#value>(#name)),
        });
        quote!(::std::vec![#(#each),*])
    }

    /// The callee's statements: decode every argument, run `prepare`, and bind `output` to the
    /// result of calling `path` with `receiver` and the arguments.
    pub(crate) fn invoke(&self, prepare: &Tokens, path: &Tokens, receiver: &Tokens) -> Tokens {
        let ray = &self.ray;
        let count = self.parameters.len();
        let locals: Vec<_> = (0..count).map(|index| format_ident!("argument_{index}")).collect();
        let decoded = self.parameters.iter().enumerate().map(|(index, parameter)| {
            let Parameter { owned, listed, .. } = parameter;
            let list = listed.as_ref().map(|value| quote!(call.refs::<#value>(#index)));
            list.unwrap_or_else(|| quote!(call.argument::<#owned>(#index)))
        });
        let passed = self.parameters.iter().zip(&locals).map(|(parameter, local)| {
            if parameter.is_borrowed {
                quote!(::std::borrow::Borrow::borrow(&#local?))
            } else {
                quote!(#local?)
            }
        });
        let report = match self.returns_a_borrow {
            true => quote!(#ray::__private::Report::report(&#ray::__private::Returned(&error))),
            false => quote! {
                use #ray::__private::Report as _;
                (&&&&#ray::__private::Returned(&error)).report()
            },
        };
        let unwrap = self.is_fallible.then(|| quote!(.map_err(|error| { #report })?));
        // All are decoded before any failure returns, since decoding takes over what was delivered.
        quote! {
            #ray::__private::Invocation::expect_arguments(call, #count)?;
            #(let #locals = #decoded;)*
            #prepare
            let output = #path(#receiver #(#passed),*) #unwrap;
        }
    }

    /// Lists the callee in the program's registry, as `name` and with `body` as its code.
    pub(crate) fn register(&self, name: &Tokens, kind: &Tokens, body: &Tokens) -> Tokens {
        let ray = &self.ray;
        quote! {
            const _: () = {
                #[#ray::__private::linkme::distributed_slice(#ray::__private::REGISTRY)]
                #[linkme(crate = #ray::__private::linkme)]
                static ENTRY: #ray::__private::Entry = #ray::__private::Entry {
                    name: #name,
                    kind: #ray::__private::Kind::#kind,
                    run: |call| { #body },
                };
            };
        }
    }
}

impl Parameter {
    fn parse((index, typed): (usize, &syn::PatType)) -> Result<Self> {
        let name = match &*typed.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            _ => format_ident!("argument_{index}"),
        };
        let (owned, is_borrowed) = match &*typed.ty {
            Type::Reference(reference) if reference.mutability.is_some() => {
                let problem = "the caller would not see a change to this; take it by value";
                return Err(Error::new(reference.span(), problem));
            }
            Type::Reference(syn::TypeReference { elem, .. }) => {
                (quote!(<#elem as ::std::borrow::ToOwned>::Owned), true)
            }
            owned => (quote!(#owned), false),
        };
        let list = match &*typed.ty {
            Type::Reference(reference) => match &*reference.elem {
                Type::Slice(slice) => Some(&*slice.elem),
                _ => None,
            },
            owned => first_argument(owned, "Vec"),
        };
        let listed = list.and_then(|item| first_argument(item, "ObjectRef"));
        Ok(Self { name, owned, is_borrowed, listed: listed.map(|value| quote!(#value)) })
    }
}

/// Whether a type is written with a reference, or with the lifetime of one.
fn borrows(written: Tokens) -> bool {
    let text = written.to_string();
    text.contains('&') || text.contains("'_")
}

/// The `T` of a type that is written `name<T, ..>`.
fn first_argument<'a>(whole: &'a Type, name: &str) -> Option<&'a Type> {
    let Type::Path(path) = whole else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == name)?;
    let PathArguments::AngleBracketed(list) = &last.arguments else { return None };
    match list.args.first()? {
        GenericArgument::Type(first) => Some(first),
        _ => None,
    }
}

/// The `T` of a type that is written `Result<T, ..>`, or `()` for a bare `Result`.
fn success_type(whole: &Type) -> Option<Tokens> {
    let Type::Path(path) = whole else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == "Result")?;
    match &last.arguments {
        PathArguments::AngleBracketed(_) => first_argument(whole, "Result").map(|ok| quote!(#ok)),
        _ => Some(quote!(())),
    }
}

pub(crate) fn docs(attributes: &[syn::Attribute]) -> Tokens {
    let docs = attributes.iter().filter(|attribute| attribute.path().is_ident("doc"));
    quote!(#(#docs)*)
}

/// What generated items allow, since they can't know the visibility of the user's types.
pub(crate) fn allowances() -> Tokens {
    quote! {
        #[allow(dead_code, missing_docs, private_bounds, private_interfaces, unreachable_pub)]
        #[allow(clippy::too_many_arguments)]
    }
}
