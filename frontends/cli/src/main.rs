//! The `ray-ascend` program.

fn main() -> std::process::ExitCode {
    ray_ascend_cli::run()
}
