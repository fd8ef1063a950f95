//! The work in a sandbox, as scripts for a POSIX shell.
//!
//! ```text
//! ~/drill/work/       the files, which nothing touches between the two looks at them
//!         progress    how many steps of the task are done
//!         effects     a line for each time that the tool has run
//! ```

use sha2::{Digest, Sha256};

use crate::provider::{Script, quoted};

pub(crate) const UPLOAD: &str = "/tmp/drill-fixture.tar";
/// In memory, and removed as it is read. In a script, a credential would end up in the provider's records.
pub(crate) const CREDENTIAL: &str = "/dev/shm/drill-credential";
const CACHE_FILE: u64 = 256 << 10;
/// A repository whose commit is always the same, with work that is not committed.
const REPOSITORY: &str = r#"export GIT_AUTHOR_DATE=2026-01-01T00:00:00Z GIT_COMMITTER_DATE=2026-01-01T00:00:00Z
git init -q; mkdir src; echo .cache >.git/info/exclude
for n in $(seq 20); do seq $n 500 >src/module$n.txt; done
git add src; git -c user.name=Drill -c user.email=drill@example.test commit -qm "Start the task"
echo edited >>src/module1.txt; echo staged >>src/module2.txt; git add src/module2.txt
rm src/module3.txt; echo new >src/untracked.txt"#;
const STEP: &str =
    r#"test "$(git log --format=%s)" = "Start the task"; test "$(git status --porcelain | wc -l)" -eq 4"#;

#[derive(Debug, Default)]
pub struct Fixture {
    /// The user's own files as a tar, in place of the repository.
    pub archive: Option<Vec<u8>>,
    /// Run in them once, as to install dependencies. This and the next get `$DRILL_CREDENTIAL`.
    pub setup: Option<String>,
    /// Run in them after the recovery.
    pub step: Option<String>,
    /// The size of the dependency cache.
    pub cache_bytes: u64,
    /// Prints a credential, on this machine. Without it one is made up.
    pub credential_command: Option<String>,
}

pub(crate) fn random() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn in_home(text: impl std::fmt::Display) -> Script {
    Script::new(format!("set -e; cd ~/drill\n{text}"))
}

fn users(command: Option<&str>) -> String {
    command.map_or(":".into(), |command| format!("sh -ec {} >&2", quoted(command)))
}

impl Fixture {
    pub(crate) fn build(&self) -> Script {
        let files =
            if self.archive.is_some() { &format!("tar -xf {UPLOAD}; rm {UPLOAD}") } else { REPOSITORY };
        let (take, setup, size) = (take_credential(), users(self.setup.as_deref()), self.cache_bytes);
        let cache = format!("head -c {size} /dev/urandom | split -a 5 -b {CACHE_FILE} - .cache/drill-");
        Script::new(format!(
            "set -e; mkdir -p ~/drill/work; cd ~/drill/work\n{take}\n{files}\n{setup}\nmkdir -p .cache; {cache}"
        ))
    }

    /// Prints proof that it had the credential.
    pub(crate) fn next_step(&self) -> Script {
        let is_built_in = self.archive.is_none() && self.setup.is_none();
        let (take, step) = (take_credential(), users(self.step.as_deref().or(is_built_in.then_some(STEP))));
        let proof = r#"printf '%s %s' "$DRILL_CREDENTIAL" "$(cat progress)" | sha256sum"#;
        in_home(format!("{take}\n(cd work; {step})\n{ADVANCE}; {proof}"))
    }
}

fn take_credential() -> String {
    format!("DRILL_CREDENTIAL=$(cat {CREDENTIAL}); rm {CREDENTIAL}; export DRILL_CREDENTIAL")
}

const ADVANCE: &str = "echo $(($(cat progress) + 1)) >progress.new; mv progress.new progress";

pub(crate) fn proof(credential: &str, progress: u32) -> String {
    hex::encode(Sha256::digest(format!("{credential} {progress}")))
}

/// Starts a process that has a token in its memory and nowhere else, and prints the token.
pub(crate) fn hold_token() -> Script {
    in_home(
        r#"token=$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')
DRILL_TOKEN=$token nohup sleep 2000000 >/dev/null 2>&1 </dev/null &
echo $! >holder; echo $token"#,
    )
}

/// Two steps of the task. Since it has a key, its result tells that the provider has the files so far.
pub(crate) fn first_steps() -> Script {
    Script { key: Some("drill-first-steps"), ..in_home(": >effects; echo 2 >progress") }
}

pub(crate) const EFFECT: &str = "effect ";
pub(crate) const FINISHED: &str = "finished";

/// The third step. Its effect is to tell the drill a new random word, which no rollback of the sandbox can take back.
pub(crate) fn tool() -> Script {
    let text = format!(
        r#"word=$(od -An -N8 -tx8 /dev/urandom | tr -d ' '); echo $$ >tool; echo "{EFFECT}$word" | tee -a effects
until [ -e gate ]; do sleep 0.05; done
{ADVANCE}; echo {FINISHED}"#
    );
    Script { key: Some("drill-tool"), ..in_home(text) }
}

/// Lets the tool go on from its effect.
pub(crate) fn open_gate() -> Script {
    in_home(": >gate")
}

pub(crate) fn kill_tool() -> Script {
    in_home("kill -9 $(cat tool)")
}

/// Prints a fact, two spaces and a path on each line.
pub(crate) fn hashes() -> Script {
    in_home(
        r#"cd work; find . -type f -exec sha256sum {} +; find . -exec stat -c '%A  %n' {} +
find . -type l -exec sh -c 'for link; do echo "$(readlink "$link")  $link"; done' - {} +"#,
    )
}

/// Prints the progress, the token if its process still has it, and the effects.
pub(crate) fn state() -> Script {
    in_home(
        r#"cat progress
echo "token $(tr '\0' '\n' 2>/dev/null </proc/$(cat holder)/environ | sed -n 's/^DRILL_TOKEN=//p')"
cat effects"#,
    )
}

/// Prints the files that have it.
pub(crate) fn find_credential() -> Script {
    in_home(format!("grep -rlF -f {CREDENTIAL} . || true; rm {CREDENTIAL}"))
}
