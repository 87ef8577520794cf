/// Turns C declarations into a struct `Functions` with one unsafe method for each.
/// `Functions::resolve` fails unless the library has them all.
///
/// ```
/// sdk_loader::function_table! {
///     pub fn abs(value: core::ffi::c_int) -> core::ffi::c_int;
/// }
/// let libc = sdk_loader::Library::global_scope();
/// // SAFETY: that is `abs`'s signature, and it accepts -3.
/// assert_eq!(unsafe { Functions::resolve(|name| libc.symbol(name))?.abs(-3) }, 3);
/// # Ok::<(), sdk_loader::MissingSymbol>(())
/// ```
#[macro_export]
macro_rules! function_table {
    ($(pub fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {
        /// The library's functions, resolved at run time.
        #[derive(Clone, Debug)]
        pub struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $output)?,)*
        }

        #[allow(missing_docs, clippy::missing_safety_doc, clippy::too_many_arguments)]
        impl Functions {
            /// Looks every function up by name.
            ///
            /// # Safety
            /// Each address must be that of a function with the declared signature, for good.
            pub unsafe fn resolve(
                lookup: impl Fn(&::core::ffi::CStr) -> Option<$crate::Symbol>,
            ) -> Result<Self, $crate::MissingSymbol> {
                Ok(Self {
                    // SAFETY: the caller's promise.
                    $($name: unsafe { $crate::lookup_function!(lookup, $name) }
                        .ok_or($crate::MissingSymbol(stringify!($name)))?,)*
                })
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($arg: $type),*) $(-> $output)? {
                // SAFETY: the caller keeps the C function's contract.
                unsafe { (self.$name)($($arg),*) }
            })*
        }
    };
}

/// Like [`function_table!`], for libraries whose versions differ: `Functions::resolve` always
/// succeeds, and a call to a function that is not there returns `Err(MissingSymbol)`.
///
/// ```
/// sdk_loader::optional_function_table! {
///     pub fn not_in_libc();
/// }
/// let libc = sdk_loader::Library::global_scope();
/// // SAFETY: nothing is resolved, so nothing is called.
/// let called = unsafe { Functions::resolve(|name| libc.symbol(name)).not_in_libc() };
/// assert_eq!(called, Err(sdk_loader::MissingSymbol("not_in_libc")));
/// ```
#[macro_export]
macro_rules! optional_function_table {
    ($(pub fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {
        /// The library's functions, resolved at run time. A field is `None` if it lacks that one.
        #[derive(Clone, Debug)]
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub struct Functions {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) $(-> $output)?>,)*
        }

        #[allow(missing_docs, unused_parens)]
        #[allow(clippy::missing_safety_doc, clippy::too_many_arguments)]
        impl Functions {
            /// Looks every function up by name.
            ///
            /// # Safety
            /// Each address must be that of a function with the declared signature, for good.
            pub unsafe fn resolve(
                lookup: impl Fn(&::core::ffi::CStr) -> Option<$crate::Symbol>,
            ) -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self { $($name: $crate::lookup_function!(lookup, $name),)* } }
            }

            $(#[inline]
            pub unsafe fn $name(
                &self,
                $($arg: $type),*
            ) -> Result<($($output)?), $crate::MissingSymbol> {
                let function = self.$name.ok_or($crate::MissingSymbol(stringify!($name)))?;
                // SAFETY: the caller keeps the C function's contract.
                Ok(unsafe { function($($arg),*) })
            })*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! lookup_function {
    ($lookup:ident, $name:ident) => {
        ::core::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes())
            .ok()
            .and_then(&$lookup)
            .map(|address| ::core::mem::transmute_copy(&address))
    };
}
