//! CANN's operators, which an installation may lack.

use std::sync::OnceLock;

use ascend_acl_sys::operators::Functions;

use crate::{Cann, LoadError, guard_exit};

/// The operators that belong with the process's CANN. They are large, so the first call opens them.
pub fn operators() -> Result<&'static Functions, LoadError> {
    static OPERATORS: OnceLock<Result<Functions, LoadError>> = OnceLock::new();
    let cann = Cann::get()?;
    let open = || {
        let libraries = cann.libraries.open_operators()?;
        guard_exit();
        // SAFETY: the signatures are those of CANN's reference, and CANN is never unloaded.
        let functions = unsafe { Functions::resolve(|name| libraries.symbol(name)) };
        // A missing one would otherwise show only once there is something to leak.
        match functions.aclnnCast.and(functions.aclDestroyTensor) {
            Some(_) => Ok(functions),
            None => Err(LoadError::Broken("it lacks aclnnCast or aclDestroyTensor".to_owned())),
        }
    };
    OPERATORS.get_or_init(open).as_ref().map_err(Clone::clone)
}
