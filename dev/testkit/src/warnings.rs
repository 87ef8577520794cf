use std::sync::Mutex;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// What the libraries have told this process's user, since the first call of this.
pub fn warnings() -> Vec<String> {
    deadline::log::by(|line| LINES.lock().unwrap().push(line.to_owned()));
    LINES.lock().unwrap().clone()
}
