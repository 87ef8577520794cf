//! Writes rustdoc's types and bounds as Rust. `None` means that a user could not write one.

use rustdoc_types::{
    AssocItemConstraintKind, Crate, GenericArg, GenericArgs, GenericBound, GenericParamDef,
    GenericParamDefKind, Generics, Path, Term, TraitBoundModifier, Type, WherePredicate,
};

use super::names::Names;

#[derive(Clone, Copy)]
pub(super) struct Spelling<'a> {
    pub(super) names: &'a Names<'a>,
    pub(super) krate: &'a Crate,
    /// What `Self` stands for.
    pub(super) this: &'a str,
    /// What a lifetime that was left out stands for.
    pub(super) elided: &'a str,
}

/// Generic parameters, in the pieces that a declaration and a call need.
#[derive(Clone, Default)]
pub(super) struct Parameters {
    pub(super) lifetimes: Vec<String>,
    pub(super) types: Vec<String>,
    pub(super) predicates: Vec<String>,
}

impl Parameters {
    /// Such as `<'a, T>`.
    pub(super) fn list(&self) -> String {
        angled([&self.lifetimes[..], &self.types].concat())
    }

    pub(super) fn where_clause(&self) -> String {
        let predicates = self.predicates.join(", ");
        if predicates.is_empty() { predicates } else { format!(" where {predicates}") }
    }
}

pub(super) fn angled(words: Vec<String>) -> String {
    if words.is_empty() { String::new() } else { format!("<{}>", words.join(", ")) }
}

impl Spelling<'_> {
    pub(super) fn type_(self, type_: &Type) -> Option<String> {
        Some(match type_ {
            Type::Generic(name) if name == "Self" => self.this.to_owned(),
            Type::Generic(name) | Type::Primitive(name) => name.replace("never", "!"),
            Type::ResolvedPath(path) => self.path(path)?,
            Type::Tuple(types) if types.len() == 1 => format!("({},)", self.types(types)?),
            Type::Tuple(types) => format!("({})", self.types(types)?),
            Type::Slice(type_) => format!("[{}]", self.type_(type_)?),
            Type::Array { type_, len } => format!("[{}; {len}]", self.type_(type_)?),
            Type::ImplTrait(bounds) => format!("(impl {})", self.bounds(bounds)?),
            Type::DynTrait(object) => {
                let traits = object.traits.iter().map(|one| self.path(&one.trait_));
                let mut bounds = traits.collect::<Option<Vec<_>>>()?;
                bounds.extend(object.lifetime.clone());
                format!("(dyn {})", bounds.join(" + "))
            }
            Type::RawPointer { is_mutable, type_ } => {
                format!("*{} {}", if *is_mutable { "mut" } else { "const" }, self.type_(type_)?)
            }
            Type::BorrowedRef { lifetime, is_mutable, type_ } => {
                let lifetime = self.lifetime(lifetime.as_deref().unwrap_or("'_"));
                let lifetime = if lifetime == "'_" { String::new() } else { lifetime + " " };
                format!(
                    "&{lifetime}{}{}",
                    if *is_mutable { "mut " } else { "" },
                    self.type_(type_)?
                )
            }
            Type::QualifiedPath { name, self_type, trait_, .. } => {
                format!("<{} as {}>::{name}", self.type_(self_type)?, self.path(trait_.as_ref()?)?)
            }
            Type::FunctionPointer(_) | Type::Pat { .. } | Type::Infer => return None,
        })
    }

    pub(super) fn path(self, path: &Path) -> Option<String> {
        let arguments = match path.args.as_deref() {
            None => String::new(),
            Some(GenericArgs::AngleBracketed { args, constraints }) => {
                let arguments = args.iter().map(|argument| match argument {
                    GenericArg::Lifetime(lifetime) => Some(self.lifetime(lifetime)),
                    GenericArg::Type(type_) => self.type_(type_),
                    GenericArg::Const(constant) => Some(constant.expr.clone()),
                    GenericArg::Infer => None,
                });
                let constraints = constraints.iter().map(|one| match &one.binding {
                    AssocItemConstraintKind::Equality(Term::Type(type_)) => {
                        Some(format!("{} = {}", one.name, self.type_(type_)?))
                    }
                    AssocItemConstraintKind::Equality(Term::Constant(_)) => None,
                    AssocItemConstraintKind::Constraint(bounds) => {
                        Some(format!("{}: {}", one.name, self.bounds(bounds)?))
                    }
                });
                angled(arguments.chain(constraints).collect::<Option<_>>()?)
            }
            Some(GenericArgs::Parenthesized { inputs, output }) => {
                let closure = Self { elided: "'_", ..self };
                format!("({}){}", closure.types(inputs)?, closure.output(output.as_ref())?)
            }
            Some(GenericArgs::ReturnTypeNotation) => return None,
        };
        Some(self.names.path(self.krate, path.id)? + &arguments)
    }

    pub(super) fn output(self, type_: Option<&Type>) -> Option<String> {
        type_.map_or(Some(String::new()), |type_| Some(format!(" -> {}", self.type_(type_)?)))
    }

    pub(super) fn bounds(self, bounds: &[GenericBound]) -> Option<String> {
        let bounds = bounds.iter().map(|bound| match bound {
            GenericBound::TraitBound { trait_, generic_params, modifier } => {
                let maybe = if *modifier == TraitBoundModifier::Maybe { "?" } else { "" };
                Some(format!("{}{maybe}{}", for_all(generic_params), self.path(trait_)?))
            }
            GenericBound::Outlives(lifetime) => Some(self.lifetime(lifetime)),
            GenericBound::Use(_) => None,
        });
        Some(bounds.collect::<Option<Vec<_>>>()?.join(" + "))
    }

    /// `outer` and then `generics`, with all their bounds as predicates.
    pub(super) fn parameters(self, outer: &Parameters, generics: &Generics) -> Option<Parameters> {
        let Parameters { mut lifetimes, mut types, mut predicates } = outer.clone();
        for GenericParamDef { name, kind } in &generics.params {
            let bounds = match kind {
                GenericParamDefKind::Type { is_synthetic: true, .. } => continue,
                GenericParamDefKind::Type { bounds, .. } => {
                    types.push(name.clone());
                    self.bounds(bounds)?
                }
                GenericParamDefKind::Lifetime { outlives } => {
                    lifetimes.push(name.clone());
                    outlives.join(" + ")
                }
                GenericParamDefKind::Const { type_, .. } => {
                    types.push(format!("const {name}: {}", self.type_(type_)?));
                    continue;
                }
            };
            predicates.extend((!bounds.is_empty()).then(|| format!("{name}: {bounds}")));
        }
        for predicate in &generics.where_predicates {
            predicates.push(match predicate {
                WherePredicate::BoundPredicate { type_, bounds, generic_params } => {
                    let (type_, bounds) = (self.type_(type_)?, self.bounds(bounds)?);
                    format!("{}{type_}: {bounds}", for_all(generic_params))
                }
                WherePredicate::LifetimePredicate { lifetime, outlives } => {
                    format!("{lifetime}: {}", outlives.join(" + "))
                }
                WherePredicate::EqPredicate { .. } => return None,
            });
        }
        Some(Parameters { lifetimes, types, predicates })
    }

    fn types(self, types: &[Type]) -> Option<String> {
        Some(types.iter().map(|type_| self.type_(type_)).collect::<Option<Vec<_>>>()?.join(", "))
    }

    fn lifetime(self, name: &str) -> String {
        if name == "'_" { self.elided } else { name }.to_owned()
    }
}

fn for_all(lifetimes: &[GenericParamDef]) -> String {
    let names = angled(lifetimes.iter().map(|lifetime| lifetime.name.clone()).collect());
    if names.is_empty() { names } else { format!("for{names} ") }
}
