//! The credential vault. No route gives a value back.

use std::collections::BTreeMap;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use hibernal_engine::model::NamePattern;
use hibernal_engine::{
    Binding, BoundHeader, Credential, EgressChange, Error, ErrorKind, Places, Sandbox, Substitution, Vault,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoints::Opened;
use crate::App;
use crate::access::LOOK;
use crate::e2b::with;
use crate::extract::Input;
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v1/sandboxes/{id}/credential-vault", get(show).post(create).patch(change).delete(remove))
        .route("/v1/sandboxes/{id}/credential-vault/{list}", get(show_part))
        .route("/v1/sandboxes/{id}/credential-vault/{list}/{name}", get(show_part))
}

pub(super) fn sidecar_routes() -> Router<App> {
    Router::new()
        .route("/credential-vault", get(show).post(create).patch(change).delete(remove))
        .route("/credential-vault/{list}", get(show_part))
        .route("/credential-vault/{list}/{name}", get(show_part))
}

#[derive(Deserialize)]
struct NewCredential {
    name: String,
    source: Source,
}

#[derive(Deserialize)]
struct Source {
    r#type: Option<String>,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct NewBinding {
    name: String,
    r#match: Match,
    auth: Auth,
}

#[derive(Deserialize)]
struct Match {
    hosts: Vec<NamePattern>,
    schemes: Option<Vec<String>>,
    ports: Option<Vec<u16>>,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Auth {
    r#type: Option<String>,
    credential: Option<String>,
    name: Option<String>,
    headers: Option<Vec<Header>>,
    substitutions: Option<Vec<Placeholder>>,
}

#[derive(Deserialize)]
struct Header {
    name: String,
    credential: String,
}

#[derive(Deserialize)]
struct Placeholder {
    credential: String,
    placeholder: String,
    r#in: Vec<String>,
}

impl NewCredential {
    fn translate(self, revision: u32) -> Result<(String, Credential)> {
        match self.source.r#type.filter(|kind| kind != "inline") {
            Some(kind) => Err(Refusal::unsupported(format_args!("the credential source {kind:?}"))),
            None => Ok((self.name, Credential::new(revision, self.source.value))),
        }
    }
}

impl Placeholder {
    fn translate(self) -> Result<Substitution> {
        if let Some(place) = self.r#in.iter().find(|it| !["path", "query", "header"].contains(&it.as_str())) {
            return Err(Refusal::unsupported(format_args!("a substitution in {place:?}")));
        }
        let has = |place: &str| self.r#in.iter().any(|it| it == place);
        let places = Places { path: has("path"), query: has("query"), headers: has("header") };
        Ok(Substitution { placeholder: self.placeholder, credential: self.credential, places })
    }
}

impl NewBinding {
    fn translate(self, revision: u32) -> Result<(String, Binding)> {
        let Self { name, r#match: Match { hosts, schemes, ports, methods, paths }, auth } = self;
        if schemes.iter().flatten().any(|it| it != "https") || ports.iter().flatten().any(|it| *it != 443) {
            return Err(Refusal::unsupported("a match for other schemes or ports than https and 443"));
        }
        let header = |name: &str, prefix: &str, credential| BoundHeader {
            name: name.into(),
            prefix: prefix.into(),
            credential,
        };
        let kind = auth.r#type.ok_or_else(|| Refusal::unsupported("an auth without a type"))?;
        let headers = match (kind.as_str(), auth.credential, auth.name, auth.headers) {
            ("bearer", Some(credential), ..) => vec![header("Authorization", "Bearer ", credential)],
            ("basic", Some(credential), ..) => vec![header("Authorization", "Basic ", credential)],
            ("apiKey", Some(credential), Some(name), _) => vec![header(&name, "", credential)],
            ("customHeaders", .., Some(all)) => {
                all.into_iter().map(|it| header(&it.name, "", it.credential)).collect()
            }
            ("passthrough", ..) => Vec::new(),
            _ => {
                let kinds = "bearer or basic with a credential, apiKey with a name too, customHeaders with headers, or passthrough";
                return Err(Refusal::invalid(format!("the auth of binding {name:?} must be {kinds}")));
            }
        };
        let or = |given: Option<Vec<String>>, usual: &[&str]| {
            given
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| usual.iter().map(ToString::to_string).collect())
        };
        let (methods, paths) = (or(methods, &["GET", "POST", "PUT", "PATCH", "DELETE"]), or(paths, &["/*"]));
        let substitutions =
            auth.substitutions.into_iter().flatten().map(Placeholder::translate).collect::<Result<_>>()?;
        Ok((name, Binding { revision, kind, hosts, methods, paths, headers, substitutions }))
    }
}

#[derive(Deserialize)]
struct Mutations<T> {
    add: Option<Vec<T>>,
    replace: Option<Vec<T>>,
    delete: Option<Vec<String>>,
}

impl<T> Mutations<T> {
    fn apply<U>(
        self,
        all: &mut BTreeMap<String, U>,
        translate: impl Fn(T) -> Result<(String, U)>,
    ) -> Result<()> {
        let missing = |name| Refusal::invalid(format!("the vault has no {name:?}"));
        for name in self.delete.into_iter().flatten() {
            all.remove(&name).ok_or_else(|| missing(name))?;
        }
        for entry in self.replace.into_iter().flatten() {
            let (name, new) = translate(entry)?;
            *all.get_mut(&name).ok_or_else(|| missing(name.clone()))? = new;
        }
        for entry in self.add.into_iter().flatten() {
            let (name, new) = translate(entry)?;
            if all.insert(name.clone(), new).is_some() {
                return Err(Refusal::invalid(format!("the vault has {name:?} already")));
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Create {
    credentials: Option<Vec<NewCredential>>,
    bindings: Option<Vec<NewBinding>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    expected_revision: Option<u32>,
    credentials: Option<Mutations<NewCredential>>,
    bindings: Option<Mutations<NewBinding>>,
}

impl Change {
    fn applied_to(self, mut vault: Vault) -> hibernal_engine::Result<Vault> {
        if self.expected_revision.is_some_and(|expected| expected != vault.revision) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the vault is at revision {}", vault.revision),
            ));
        }
        let revision = vault.revision + 1;
        let credentials =
            self.credentials.map(|it| it.apply(&mut vault.credentials, |new| new.translate(revision)));
        let bindings = self.bindings.map(|it| it.apply(&mut vault.bindings, |new| new.translate(revision)));
        credentials
            .into_iter()
            .chain(bindings)
            .collect::<Result<()>>()
            .map_err(|it| Error::invalid(it.message))?;
        Ok(Vault { revision, ..vault })
    }
}

fn existing(sandbox: &Sandbox) -> hibernal_engine::Result<Vault> {
    let missing = || Error::new(ErrorKind::NotFound, "the sandbox has no credential vault");
    sandbox.vault().filter(|vault| vault.revision > 0).ok_or_else(missing)
}

fn describe(sandbox: &Sandbox) -> Result<Value> {
    let Vault { revision, credentials, bindings } = existing(sandbox)?;
    let credential = |(name, it): (_, Credential)| json!({ "name": name, "sourceType": "inline", "revision": it.revision });
    let binding = |(name, it): (_, Binding)| {
        let header = it.headers.first().filter(|_| it.kind == "apiKey").map(|header| &header.name);
        json!({
            "name": name, "revision": it.revision, "auth": with(json!({ "type": it.kind }), json!({ "name": header })),
            "match": { "schemes": ["https"], "hosts": it.hosts, "methods": it.methods, "paths": it.paths },
        })
    };
    Ok(json!({
        "revision": revision,
        "credentials": credentials.into_iter().map(credential).collect::<Value>(),
        "bindings": bindings.into_iter().map(binding).collect::<Value>(),
    }))
}

type Edit = Box<dyn FnOnce(&Sandbox) -> hibernal_engine::Result<Vault> + Send>;

async fn edit(sandbox: &Sandbox, edit: Edit) -> Result<()> {
    let change = |it: &Sandbox| Ok(EgressChange { vault: Some(Some(edit(it)?)), ..EgressChange::default() });
    Ok(sandbox.edit_egress(change).await?)
}

async fn show(Opened(sandbox): Opened<LOOK>) -> Result<Json<Value>> {
    describe(&sandbox).map(Json)
}

#[derive(Deserialize)]
struct Part {
    list: String,
    name: Option<String>,
}

async fn show_part(
    Opened(sandbox): Opened<LOOK>,
    Path(Part { list, name }): Path<Part>,
) -> Result<Json<Value>> {
    let vault = describe(&sandbox)?;
    let found = vault[&list].as_array().and_then(|entries| match &name {
        Some(name) => entries.iter().find(|entry| entry["name"] == *name).cloned(),
        None => Some(json!({ "revision": vault["revision"], &list: entries })),
    });
    let missing =
        || Refusal::new(StatusCode::NOT_FOUND, format!("the vault has no {:?}", name.unwrap_or(list)));
    found.map(Json).ok_or_else(missing)
}

async fn create(Opened(sandbox): Opened, Input(request): Input<Create>) -> Result<(StatusCode, Json<Value>)> {
    let change = Change {
        expected_revision: None,
        credentials: Some(Mutations { add: request.credentials, replace: None, delete: None }),
        bindings: Some(Mutations { add: request.bindings, replace: None, delete: None }),
    };
    let make = |sandbox: &Sandbox| match existing(sandbox) {
        Ok(_) => Err(Error::new(ErrorKind::AlreadyExists, "the sandbox has a credential vault already")),
        Err(_) => change.applied_to(Vault::default()),
    };
    edit(&sandbox, Box::new(make)).await?;
    Ok((StatusCode::CREATED, Json(describe(&sandbox)?)))
}

async fn change(Opened(sandbox): Opened, Input(change): Input<Change>) -> Result<Json<Value>> {
    edit(&sandbox, Box::new(|sandbox| change.applied_to(existing(sandbox)?))).await?;
    describe(&sandbox).map(Json)
}

/// The sandbox stays prepared for another.
async fn remove(Opened(sandbox): Opened) -> Result<StatusCode> {
    edit(&sandbox, Box::new(|sandbox| existing(sandbox).map(|_| Vault::default()))).await?;
    Ok(StatusCode::NO_CONTENT)
}
