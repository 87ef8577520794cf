use std::fs;
use std::path::{Path, PathBuf};

use crate::home::folder_in;
use crate::python::active_search_path;
use crate::{Error, Progress, PythonEnv, Result, Wheels};

/// A native SDK that its makers ship inside Python wheels.
#[derive(Clone, Copy, Debug)]
pub struct Sdk {
    /// Its name in messages and folder names.
    pub name: &'static str,
    /// The variable that names its package folder outright.
    pub variable: &'static str,
    /// Its package folder below `site-packages`.
    pub package: &'static str,
    /// A file in the package folder, without which the SDK is not there.
    pub marker: &'static str,
    /// The wheels to install. The first one has the native files, and its version is the SDK's.
    /// The last one is what Python users install.
    pub distributions: &'static [&'static str],
    /// What is taken from those wheels.
    pub wheels: Wheels,
    /// The version that [`Sdk::install`] installs.
    pub pinned: &'static str,
    /// The versions known to work; `2.61` covers `2.61.0` and `2.61.1`.
    pub tested: &'static [&'static str],
}

/// An [`Sdk`] on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Installed {
    /// The package folder.
    pub root: PathBuf,
    /// The wheel's version, or `unknown`.
    pub version: String,
    /// If this is the private install and the active Python environment has another: why that one
    /// is not used, and how to use it. Whoever can must tell the user.
    pub notice: Option<String>,
}

impl Sdk {
    /// Looks in the SDK's variable, the active Python environment, then [`home`](crate::home).
    pub fn find(&self) -> Result<Installed> {
        let not_installed =
            |looked| Error::NotInstalled { sdk: self.name, variable: self.variable, looked };

        if let Some(root) = folder_in(self.variable) {
            let lacking = format!("{} ({}): no {}", root.display(), self.variable, self.marker);
            return self.accept(self.at(&root).ok_or_else(|| not_installed(vec![lacking]))?);
        }

        let mut looked = vec![format!("{} (not set)", self.variable)];
        let active = active_search_path().iter().find_map(|path| self.at(&path.join(self.package)));
        match active.map(|found| self.accept(found)) {
            Some(Ok(found)) => return Ok(found),
            Some(Err(untested)) => looked.push(untested.to_string()),
            None => looked.push("the active Python environment".to_owned()),
        }

        let name = self.env_name();
        looked.push(PythonEnv::folder_of(&name)?.display().to_string());
        PythonEnv::find(&name)
            .and_then(|env| self.inside(&env))
            .map(|private| Installed { notice: self.notice(), ..private })
            .ok_or_else(|| not_installed(looked))
    }

    /// Like [`Sdk::find`], but installs the pinned version where nothing is found or named.
    pub fn find_or_install(&self, progress: Progress) -> Result<Installed> {
        let found = match self.find() {
            Err(Error::NotInstalled { .. }) if folder_in(self.variable).is_none() => {
                // The SDK is of no use without its bridge, and the download takes a while.
                if !self.has_carried_bridge() {
                    crate::compiler_version()?;
                }
                self.install(progress)?;
                self.find()
            }
            found => found,
        }?;
        found.notice.iter().for_each(|notice| progress(&format!("Note: {notice}")));
        Ok(found)
    }

    /// Installs the pinned version into [`home`](crate::home), unless it is there already.
    pub fn install(&self, progress: Progress) -> Result<Installed> {
        let pins = self.distributions.iter().map(|name| format!("{name}=={}", self.pinned));
        self.install_as(&self.env_name(), &Vec::from_iter(pins), self.wheels, progress)
    }

    /// Installs the pinned version's native files for another architecture, to compile against.
    pub fn install_for(&self, arch: &str, progress: Progress) -> Result<Installed> {
        let (native, version) = (self.distributions.first().unwrap_or(&self.name), self.pinned);
        let pins = [
            format!("{native}=={version}"),
            format!("--platform=manylinux2014_{arch}"),
            format!("--platform=manylinux_2_34_{arch}"),
        ];
        let name = format!("{native}-{version}-{arch}");
        self.install_as(&name, &pins, Wheels::UnpackedFor("3.11"), progress)
    }

    fn install_as(
        &self,
        name: &str,
        pins: &[String],
        wheels: Wheels,
        progress: Progress,
    ) -> Result<Installed> {
        let pins: Vec<&str> = pins.iter().map(String::as_str).collect();
        let env = PythonEnv::install(name, &pins, wheels, progress)?;
        self.inside(&env).ok_or_else(|| Error::Install {
            what: pins.join(" "),
            cause: format!(
                "{}/{} is missing; delete {} to install it anew",
                self.package,
                self.marker,
                PythonEnv::folder_of(name).unwrap_or_default().display()
            ),
        })
    }

    /// Whether this program [carries](crate::carry) the bridge to the pinned version.
    pub fn has_carried_bridge(&self) -> bool {
        crate::carried::find(self.name, self.pinned).is_some()
    }

    /// The SDK in this package folder, whatever its version.
    pub fn at(&self, root: &Path) -> Option<Installed> {
        root.join(self.marker).exists().then(|| Installed {
            root: root.to_owned(),
            version: self
                .distributions
                .first()
                .and_then(|native| self.version_at(root, native))
                .unwrap_or_else(|| "unknown".to_owned()),
            notice: None,
        })
    }

    /// Says why the active environment's package, if it has one, is passed over for the pinned one.
    fn notice(&self) -> Option<String> {
        let Self { name, pinned, distributions, .. } = *self;
        let (native, main) = (distributions.first()?, distributions.last()?);
        let (root, version) = active_search_path().iter().find_map(|folder| {
            let root = folder.join(self.package);
            let version = self.version_at(&root, main)?;
            Some((root, version))
        })?;
        let (fault, fix) = match self.is_tested(&version) {
            true => (format!("lacks {native}"), format!("run `pip install {native}=={version}`")),
            false => (
                format!("is untested (tested: {})", self.tested.join(", ")),
                format!("install {native}=={version} and set RAY_ASCEND_ALLOW_UNTESTED=1"),
            ),
        };
        let root = root.display();
        Some(format!(
            "the active {name} {version} in {root} {fault}, so a private {name} {pinned} is used \
             instead. To use yours, {fix}"
        ))
    }

    fn inside(&self, env: &PythonEnv) -> Option<Installed> {
        self.at(&env.package(self.package)?)
    }

    fn env_name(&self) -> String {
        format!("{}-{}", self.name.to_lowercase(), self.pinned)
    }

    fn version_at(&self, root: &Path, distribution: &str) -> Option<String> {
        let site_packages = root.ancestors().nth(Path::new(self.package).iter().count())?;
        let prefix = format!("{}-", distribution.replace('-', "_"));
        fs::read_dir(site_packages).ok()?.flatten().find_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            Some(name.strip_prefix(&prefix)?.strip_suffix(".dist-info")?.to_owned())
        })
    }

    /// Whether `version` is one of the [tested](Sdk::tested) ones.
    pub fn is_tested(&self, version: &str) -> bool {
        let mut rests = self.tested.iter().filter_map(|tested| version.strip_prefix(tested));
        rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    fn accept(&self, found: Installed) -> Result<Installed> {
        if self.is_tested(&found.version) || crate::is_true("RAY_ASCEND_ALLOW_UNTESTED") {
            return Ok(found);
        }
        let Installed { root, version, .. } = found;
        Err(Error::Untested { sdk: self.name, version, root, tested: self.tested })
    }
}
