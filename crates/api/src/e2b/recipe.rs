//! E2B's description of a build.

use hibernal_engine::BASE_TEMPLATE;
use hibernal_engine::image::{
    Action, Base, Dialect, Files, Login, Recipe, Stage, Start, Step, Word, registry_of,
};
use serde::Deserialize;

use super::create::bare_name;
use crate::refusal::{Refusal, Result};

const DEFAULT_IMAGE: &str = "e2bdev/base";
const MAX_STEPS: usize = 1000;
/// Gives an image what E2B's templates all have.
const PROVISION: &str = include_str!("provision.sh");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Description {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    steps: Option<Vec<Instruction>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Registry {
    #[serde(rename = "registry")]
    Password {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instruction {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl Registry {
    fn login(self, image: &str) -> Result<Login> {
        let (username, password) = match self {
            Self::Password { username, password } => (username, password),
            Self::Gcp { service_account_json } => ("_json_key".into(), service_account_json),
            Self::Aws {} => {
                return Err(Refusal::invalid(
                    "fromImageRegistry of type aws is not supported by this server; give the user name AWS, with the \
                     password that \"aws ecr get-login-password\" prints",
                ));
            }
        };
        Ok(Login {
            registry: registry_of(image).map_err(|error| Refusal::invalid(error.to_string()))?,
            username,
            password,
        })
    }
}

impl Instruction {
    fn translate(self, number: usize) -> Result<Step> {
        let given = |index: usize| self.args.get(index).filter(|text| !text.is_empty());
        let action = match (self.r#type.to_uppercase().as_str(), &self.args[..]) {
            ("RUN", [script, ..]) => Action::Script { script: script.clone(), user: given(1).cloned() },
            ("COPY" | "ADD", [source, destination, ..]) => {
                // The SDK has applied the pattern, and uploaded what matches with its directories.
                let fixed: Vec<_> =
                    source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{'])).collect();
                Action::Copy {
                    from: Files::Uploaded(self.files_hash),
                    sources: vec![Word::literal(&fixed.join("/"))],
                    destination: Word::literal(destination),
                    owner: given(2).map(|owner| Word::literal(owner)),
                    mode: given(3).map(|mode| Word::literal(mode)),
                    adds: false,
                }
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => Action::BuildEnv(
                pairs
                    .chunks(2)
                    .map(|pair| (Word::literal(&pair[0]), Word::with_variables(&pair[1])))
                    .collect(),
            ),
            ("WORKDIR", [path, ..]) => Action::Workdir(Word::with_variables(path)),
            ("USER", [name, ..]) => Action::User(Word::literal(name)),
            (other, _) => {
                return Err(Refusal::invalid(format!(
                    "step {number}, {other}, is not supported, or lacks arguments"
                )));
            }
        };
        // Values may be secrets, which do not belong in a log.
        let shown =
            self.args.iter().step_by(if matches!(action, Action::BuildEnv(_)) { 2 } else { 1 }).cloned();
        let text = format!("{} {:.200}", self.r#type, shown.collect::<Vec<_>>().join(" ").trim_end());
        Ok(Step { name: number.to_string(), text, force: self.force.unwrap_or_default(), action })
    }
}

impl Description {
    pub(super) fn translate(self) -> Result<Recipe> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let (mut steps, mut logins) = (Vec::new(), Vec::new());
        let is_default = |image: &String| image.trim_end_matches(":latest") == DEFAULT_IMAGE;
        let base =
            match (given(self.from_template), given(self.from_image).filter(|image| !is_default(image))) {
                (Some(_), Some(_)) => {
                    return Err(Refusal::invalid("give fromImage or fromTemplate, and not both"));
                }
                (template, None) => {
                    Base::Template(template.as_deref().map_or(BASE_TEMPLATE, bare_name).into())
                }
                (None, Some(image)) => {
                    logins
                        .extend(self.from_image_registry.map(|registry| registry.login(&image)).transpose()?);
                    let step = |text: &str, action| Step {
                        name: "base".into(),
                        text: text.into(),
                        force: false,
                        action,
                    };
                    steps.extend([
                        step("USER root", Action::User(Word::literal("root"))),
                        step(
                            "RUN (adding the account user)",
                            Action::Run(["/bin/sh", "-c", PROVISION].map(String::from).into()),
                        ),
                        step("USER user", Action::User(Word::literal("user"))),
                    ]);
                    Base::Any(Word::literal(&image))
                }
            };
        for (instruction, number) in self.steps.into_iter().flatten().zip(1..) {
            if number > MAX_STEPS {
                return Err(Refusal::invalid(format!("a build has at most {MAX_STEPS} steps")));
            }
            steps.push(instruction.translate(number)?);
        }
        let (command, ready) = (given(self.start_cmd), given(self.ready_cmd));
        Ok(Recipe {
            dialect: Dialect::E2b,
            stages: vec![Stage { name: None, base, steps }],
            logins,
            no_cache: self.force.unwrap_or_default(),
            start: (command.is_some() || ready.is_some()).then_some(Start { command, ready }),
            ..Recipe::default()
        })
    }
}
