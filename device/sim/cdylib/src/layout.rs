//! Which library holds which functions.

use ascend_sim::export::{
    ACL, CAST, COLLECTIVES, COMMUNICATORS, FunctionSet, OPERANDS, OPERATORS, PLATFORM, RDMA,
    RUNTIME,
};

const OP_COMPILER: &str = "libacl_op_compiler.so";

/// How a CANN release spreads its functions over libraries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// CANN 8.2: `libascendcl.so`, `libhccl.so` and `libopapi.so` hold nearly everything.
    Classic,
    /// CANN 8.5 and 9: ACL is in `libacl_rt.so`, communicators are in `libhcomm.so`, and the cast
    /// is in `libopapi_math.so`.
    Split,
}

pub(crate) struct Library {
    pub(crate) file: &'static str,
    pub(crate) functions: &'static [FunctionSet],
    pub(crate) needs: &'static [&'static str],
}

impl Layout {
    /// The functions that came after this release, apart from those that the datasystem's plugin
    /// needs in order to load.
    pub(crate) fn lacks(self, function: &str) -> bool {
        let later = ["aclrtIpcMem", "aclrtHostRegisterV2"];
        self == Self::Classic && later.iter().any(|start| function.starts_with(start))
    }

    /// Each comes after the ones that it needs.
    pub(crate) fn libraries(self) -> Vec<Library> {
        let library = |file, functions, needs| Library { file, functions, needs };
        let mut libraries = vec![
            library("libruntime.so", &[RUNTIME], &[]),
            library("libra.so", &[RDMA], &[]),
            library("libhccl_plf.so", &[PLATFORM], &["libra.so"]),
            library("libnnopbase.so", &[OPERANDS], &[]),
            // torch_npu needs these to load.
            library(OP_COMPILER, &[OPERATORS], &[]),
            library("libacl_tdt_channel.so", &[], &[]),
            library("libge_runner.so", &[], &[]),
            library("libgraph.so", &[], &[]),
        ];
        match self {
            Self::Classic => libraries.extend([
                library("libopapi.so", &[CAST], &["libnnopbase.so"]),
                library("libascendcl.so", &[ACL], &["libruntime.so", OP_COMPILER]),
                library("libhccl.so", &[COLLECTIVES, COMMUNICATORS], &["libhccl_plf.so"]),
            ]),
            Self::Split => libraries.extend([
                library("libopapi_math.so", &[CAST], &["libnnopbase.so"]),
                library("libopapi.so", &[], &["libopapi_math.so"]),
                library("libacl_rt.so", &[ACL], &["libruntime.so"]),
                library("libascendcl.so", &[], &["libacl_rt.so", OP_COMPILER]),
                library("libhcomm.so", &[COMMUNICATORS], &["libhccl_plf.so"]),
                library("libhccl.so", &[COLLECTIVES], &["libhcomm.so"]),
            ]),
        }
        libraries
    }
}
