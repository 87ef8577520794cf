//! What `cargo xtask sim` runs.

use std::process::ExitCode;

use ascend_sim_cdylib::{Layout, Toolkit};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (folder, layout, omitted) = match arguments.as_slice() {
        [folder, layout, omitted @ ..] if layout == "classic" => (folder, Layout::Classic, omitted),
        [folder, layout, omitted @ ..] if layout == "split" => (folder, Layout::Split, omitted),
        _ => {
            eprintln!(
                "usage: simulated-cann FOLDER classic|split [OMITTED FUNCTION OR LIBRARY]..."
            );
            return ExitCode::from(2);
        }
    };
    let omitted = omitted.iter().map(|name| name.to_string_lossy());
    match omitted.fold(Toolkit::new(layout), Toolkit::without).install(folder) {
        Ok(cann) => {
            let root = cann.root().to_string_lossy().replace('\'', r"'\''");
            let rest = "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}";
            println!("export ASCEND_HOME_PATH='{root}'");
            println!(r#"export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64{rest}""#);
            println!(r#"export ASCEND_OPP_PATH="$ASCEND_HOME_PATH/opp""#);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
