//! Fuzz targets: whatever a store holds is either refused, or read the same in every way.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::TryStreamExt;
use hibernal_disk::Owners;
use hibernal_fuzz::Unstructured;
use jiff::Timestamp;
use tokio::runtime::{Builder, Runtime};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::attributes::Attributes;
use crate::tree::{Cursor, Editor, Entry, Key, Node, Part, Value};
use crate::{Address, Blob, Commit, Error, Retention, SaveId, Store, Tree, Writer};

const TEAM: &str = "team";
const SUBJECT: &str = "team/saves/sandbox/one";
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

fn store() -> Store {
    Store::open("memory://", Owners::SERVER, Duration::from_hours(1), &[0; 32]).unwrap()
}

fn address(generation: u32) -> Address {
    Address { subject: SUBJECT.parse().unwrap(), save: SaveId::new(generation, 0, Timestamp::now()) }
}

/// Mostly as a writer would make it, so that what is wrong is found deep in the tree too.
struct Forger<'a> {
    script: Unstructured<'a>,
    writer: Writer,
    file: u64,
    made: Vec<(Key, Blob)>,
}

impl Forger<'_> {
    fn lies(&mut self) -> hibernal_fuzz::Result<bool> {
        Ok(self.script.arbitrary::<u8>()? > 250)
    }

    fn entry(&mut self) -> hibernal_fuzz::Result<Entry> {
        self.file = if self.lies()? { self.script.arbitrary()? } else { self.file.wrapping_add(1) };
        let (part, value) = match self.script.int_in_range(0..=3)? {
            0 => {
                let (mode, uid, gid, links, size, modified) = self.script.arbitrary()?;
                (
                    Part::Attributes,
                    Value::Attributes(Attributes { mode, uid, gid, links, size, modified, target: vec![] }),
                )
            }
            1 => (Part::Name(b"name".into()), Value::Name(self.script.arbitrary()?)),
            2 => (Part::Xattr(b"user.a".into()), Value::Xattr(vec![0; *self.script.choose(&[1, 40 << 10])?])),
            _ => (
                Part::Data(self.script.arbitrary()?),
                Value::Data { blob: self.blob(&[7; 64])?, stamp: [0; 8] },
            ),
        };
        Ok((Key { file: self.file, part }, value))
    }

    fn blob(&mut self, data: &[u8]) -> hibernal_fuzz::Result<Blob> {
        let mut blob = self.writer.add_blob(data).unwrap();
        if self.lies()? {
            let field = self.script.choose_iter([&mut blob.offset, &mut blob.length, &mut blob.size])?;
            *field ^= 1 << self.script.int_in_range(0..=31)?;
        }
        Ok(blob)
    }

    fn node(&mut self, height: u8) -> hibernal_fuzz::Result<(Key, Blob)> {
        let mut entries = Vec::new();
        for _ in 0..self.script.int_in_range(1..=3)? {
            entries.push(match (height, self.lies()?) {
                (0, _) => self.entry()?,
                (_, true) => {
                    self.script.choose(&self.made).cloned().map(|(key, blob)| (key, Value::Child(blob)))?
                }
                (_, false) => self.node(height - 1).map(|(key, blob)| (key, Value::Child(blob)))?,
            });
        }
        let mut first = entries[0].0.clone();
        first.file =
            first.file.wrapping_add_signed(if self.lies()? { *self.script.choose(&[-1, 1])? } else { 0 });
        let mut data = postcard::to_stdvec(&Node { height, entries }).unwrap();
        if self.lies()? {
            let place = self.script.choose_index(data.len())?;
            data[place] = self.script.arbitrary()?;
        }
        let made = (first, self.blob(&data)?);
        self.made.push(made.clone());
        Ok(made)
    }
}

async fn entries(store: &Store, tree: &Tree) -> crate::Result<Vec<Entry>> {
    store.reader(TEAM).leaves(tree, |_| true).await?.map_ok(|leaf| leaf.entries).try_concat().await
}

async fn forge_and_read(script: Unstructured<'_>) -> hibernal_fuzz::Result<()> {
    let store = store();
    let writer = store.writer(TEAM, &CancellationToken::new());
    let mut forger = Forger { script, writer, file: 255, made: Vec::new() };
    let height = forger.script.int_in_range(0..=2)?;
    let tree = Tree { root: forger.node(height)?.1, top: 256, bytes: 0 };
    let commit = Commit { trees: [("upper".into(), tree)].into(), ..Commit::default() };
    let Forger { mut writer, mut script, .. } = forger;
    writer.commit(&address(1), &commit).await.unwrap();
    if let Err(error) = store.checker(TEAM, Default::default()).check(&commit).await {
        assert!(matches!(error, Error::Damaged(_)), "{error}");
        return Ok(());
    }

    // The next save looks things up in it, and makes a new tree from it.
    let mut all = entries(&store, &tree).await.unwrap();
    let (changed, value) = (script.choose_index(all.len())?, all[0].1.clone());
    let root = block_in_place(|| {
        let (mut cursor, mut editor) = (Cursor::new(Some(tree.root)), Editor::new(Some(tree.root)));
        for entry in &all {
            assert_eq!(cursor.seek(&mut writer, &entry.0, false).unwrap().as_ref(), Some(entry));
            assert!(entry.0.file.checked_add(u32::MAX.into()).is_some(), "new files need numbers");
        }
        editor.set(&mut writer, all[0].0.clone(), Some(value)).unwrap();
        if changed > 0 {
            let (key, value) = all.remove(changed);
            assert_eq!(editor.set(&mut writer, key, None).unwrap(), Some(value));
        }
        editor.finish(&mut writer).unwrap().unwrap()
    });
    writer.commit(&address(2), &commit).await.unwrap();
    assert_eq!(entries(&store, &Tree { root, ..tree }).await.unwrap(), all);
    Ok(())
}

#[test]
fn fuzz_trees_of_a_save() {
    hibernal_fuzz::check(&[], |input| _ = RUNTIME.block_on(forge_and_read(Unstructured::new(input))));
}

/// The input is a save's name, a line's end, and the JSON of its commit. That is stored as it is, and with a true checksum.
async fn store_and_read(input: &[u8]) {
    let (name, body) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or_default());
    if let Ok(save) = String::from_utf8_lossy(name).parse::<SaveId>() {
        let later = SaveId::new(save.generation + 1, save.term + 1, save.at + Duration::from_hours(1));
        assert_eq!(Retention::default().thin(&[save, later], Timestamp::now()).last(), Some(&later));
    }
    let (store, head) = (store(), format!("hibernal 1 {}\n", blake3::hash(body)));
    for (address, record) in [(address(1), input.to_vec()), (address(2), [head.as_bytes(), body].concat())] {
        store.bucket().create(&address.to_string(), record).await.unwrap();
        let checked =
            async { store.checker(TEAM, Default::default()).check(&store.commit_at(&address).await?).await };
        assert!(matches!(checked.await, Ok(()) | Err(Error::Damaged(_) | Error::Newer { .. })));
    }
}

#[test]
fn fuzz_records_of_a_save() {
    let blob = format!(r#"{{"hash":"{:064}","pack":"{:032}","offset":8,"length":1,"size":2}}"#, 0, 0);
    let json =
        format!(r#"{{"trees":{{"upper":{{"root":{blob},"top":1,"bytes":2}}}},"blobs":{{}},"definition":1}}"#);
    let names = ["g1-1800000000000", "g1-253402207200999", "g4294967295.4294967295-1800000000000"];
    let seeds = names.map(|name| format!("{name}\n{json}").into_bytes());
    hibernal_fuzz::check(&seeds, |input| RUNTIME.block_on(store_and_read(input)));
}
