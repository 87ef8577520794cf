//! What Ray and the vendors' runtimes call each kind of accelerator.

/// The names of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Names {
    /// Ray's resource.
    pub resource: &'static str,
    /// The variable that lists the devices which a process may see.
    pub visible_variable: &'static str,
}

/// A Huawei Ascend NPU.
pub const NPU: Names = Names { resource: "NPU", visible_variable: "ASCEND_RT_VISIBLE_DEVICES" };
/// An AMD card.
pub const ROCM_GPU: Names = Names { resource: "GPU", visible_variable: "HIP_VISIBLE_DEVICES" };
/// A Hygon DCU, which ROCm's runtime drives too.
pub const DCU: Names = Names { resource: "DCU", ..ROCM_GPU };
/// An NVIDIA card.
pub const CUDA_GPU: Names = Names { visible_variable: "CUDA_VISIBLE_DEVICES", ..ROCM_GPU };
