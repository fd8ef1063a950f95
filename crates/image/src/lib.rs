//! What templates are made from: images, in registries and in archives, and Dockerfiles. Nothing here writes a file.

mod archive;
pub mod dockerfile;
mod ignore;
mod manifest;
mod recipe;
mod registry;
mod web;
mod word;

pub use self::archive::read_archive;
pub use self::ignore::Ignore;
pub use self::manifest::{Config, Image, Layer, architecture};
pub use self::recipe::{Action, Base, Dialect, Files, Recipe, Stage, Start, Step};
pub use self::registry::{Login, Repository, registry_of};
pub use self::web::{Download, PrivateHosts, Web};
pub use self::word::{Variables, Word};
