//! From a tree to the files of an empty subvolume, fetched and written in parallel.

mod make;

use std::sync::Arc;

use futures_util::TryStreamExt;
use hibernal_disk::{Files, Kind, Owners};
use rustix::fs::FileType;
use tokio_util::sync::CancellationToken;

use self::make::{Maker, Name, Plan};
use crate::tree::{Entry, Part, Value};
use crate::window::{Window, blocking, unless, wait};
use crate::{Blob, Progress, Reader, Result, Tree};

const BATCH_BYTES: u64 = 4 << 20;
const BATCH_PARTS: usize = 512;

enum Work {
    /// Make a file, fill it and give it its attributes.
    Whole(Plan),
    /// Write to the inode of a large file.
    Fill(u64),
}

struct Restore<'a> {
    reader: &'a Reader,
    tree: &'a Tree,
    maker: Arc<Maker>,
    progress: &'a Arc<Progress>,
    batch: Vec<(Work, Vec<(u64, Blob)>)>,
    /// The bytes and blobs that the batch has to fetch.
    load: (u64, usize),
    batches: Window<Vec<(u64, u64)>>,
    /// For each inode from the top on, its number in the tree.
    numbers: Vec<u64>,
    /// Directories and large files, which get their attributes when nothing more is written to them.
    unfinished: Vec<(u64, Plan)>,
}

impl Reader {
    /// The caller makes the result durable.
    pub fn restore(
        &self,
        tree: &Tree,
        files: Files,
        progress: &Arc<Progress>,
        cancelled: &CancellationToken,
    ) -> Result<()> {
        tokio::task::block_in_place(|| {
            let owners = if files.kind() == Kind::Image { Owners::SERVER } else { self.store.0.owners };
            let (names, directories) = self.outline(tree, cancelled)?;
            let maker =
                Maker::new(files, owners, tree.top, names, directories, |how| self.corrupt(&tree.root, how))?;
            let restore = Restore {
                reader: self,
                tree,
                maker: Arc::new(maker),
                progress,
                batch: Vec::new(),
                load: (0, 0),
                batches: Window::new(&self.store.0.downloads, cancelled),
                numbers: Vec::new(),
                unfinished: Vec::new(),
            };
            restore.run(cancelled)
        })
    }

    fn each_entry(
        &self,
        tree: &Tree,
        cancelled: &CancellationToken,
        mut visit: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let mut leaves = wait(cancelled, self.leaves(tree, |_| true))?;
        while let Some(leaf) = wait(cancelled, leaves.try_next())? {
            leaf.entries.into_iter().try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Every name, and the numbers of the directories in order.
    fn outline(&self, tree: &Tree, cancelled: &CancellationToken) -> Result<(Vec<Name>, Vec<u64>)> {
        let (mut names, mut directories) = (Vec::new(), Vec::new());
        self.each_entry(tree, cancelled, |(key, value)| {
            match (key.part, value) {
                (Part::Name(name), Value::Name(file)) => {
                    names.push(Name { file, parent: key.file, name: name.into() })
                }
                (_, Value::Attributes(found)) if found.kind() == FileType::Directory => {
                    directories.push(key.file)
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok((names, directories))
    }
}

/// The file whose entries are being read.
struct Current {
    plan: Plan,
    chunks: Vec<(u64, Blob)>,
    bytes: u64,
    /// Set once the file exists.
    inode: Option<u64>,
}

impl Restore<'_> {
    fn run(mut self, cancelled: &CancellationToken) -> Result<()> {
        let (reader, tree, mut current) = (self.reader, self.tree, None);
        reader.each_entry(tree, cancelled, |entry| self.take(&mut current, entry))?;
        self.end_file(current)?;
        self.send()?;
        while let Some(made) = self.batches.pop()? {
            self.number(made);
        }
        let unfinished = std::mem::take(&mut self.unfinished);
        unfinished.iter().try_for_each(|(inode, plan)| self.maker.finish_inode(*inode, plan))?;
        self.number(unfinished.iter().map(|(inode, plan)| (*inode, plan.file)));
        Ok(self.maker.files.renumber(&self.numbers)?)
    }

    fn take(&mut self, current: &mut Option<Current>, (key, value): Entry) -> Result<()> {
        let stray = || self.reader.corrupt(&self.tree.root, "a tree in it has a file that is malformed");
        match (current.as_mut().filter(|current| current.plan.file == key.file), key.part, value) {
            (None, _, Value::Attributes(attributes)) if self.maker.can_make(key.file, &attributes) => {
                let (inode, plan) =
                    (self.maker.directory(key.file), Plan { file: key.file, attributes, xattrs: Vec::new() });
                self.end_file(current.replace(Current { plan, chunks: Vec::new(), bytes: 0, inode }))
            }
            (Some(file), Part::Xattr(name), Value::Xattr(value)) => {
                file.plan.xattrs.push((name, value));
                Ok(())
            }
            (Some(_), _, Value::Name(_)) => Ok(()),
            (Some(file), Part::Data(offset), Value::Data { blob, .. }) if file.plan.holds(offset, &blob) => {
                file.chunks.push((offset, blob));
                file.bytes += u64::from(blob.size);
                if file.bytes < BATCH_BYTES && file.chunks.len() < BATCH_PARTS {
                    return Ok(());
                }
                let inode = file.inode.map_or_else(|| self.maker.make_empty(&file.plan), Ok)?;
                (file.inode, file.bytes) = (Some(inode), 0);
                self.add(Work::Fill(inode), std::mem::take(&mut file.chunks))
            }
            _ => Err(stray()),
        }
    }

    fn end_file(&mut self, file: Option<Current>) -> Result<()> {
        match file {
            Some(Current { plan, chunks, inode: Some(inode), .. }) => {
                self.unfinished.push((inode, plan));
                if chunks.is_empty() { Ok(()) } else { self.add(Work::Fill(inode), chunks) }
            }
            Some(Current { plan, chunks, .. }) => self.add(Work::Whole(plan), chunks),
            None => Ok(()),
        }
    }

    fn add(&mut self, work: Work, chunks: Vec<(u64, Blob)>) -> Result<()> {
        self.load.0 += chunks.iter().map(|(_, blob)| u64::from(blob.size)).sum::<u64>();
        self.load.1 += chunks.len().max(1);
        self.batch.push((work, chunks));
        if self.load.0 >= BATCH_BYTES || self.load.1 >= BATCH_PARTS { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        let (batch, (bytes, _)) = (std::mem::take(&mut self.batch), std::mem::take(&mut self.load));
        let (reader, maker, progress) = (self.reader.clone(), self.maker.clone(), self.progress.clone());
        let closing = self.batches.closing();
        let task = async move {
            let blobs: Vec<_> = batch.iter().flat_map(|(_, chunks)| chunks).map(|(_, blob)| *blob).collect();
            let mut fetched = unless(&closing, reader.fetch(&blobs)).await?.into_iter();
            let _turn = maker.turns.clone().acquire_owned().await;
            blocking(move || {
                let mut made = Vec::new();
                for (work, chunks) in batch {
                    let data = chunks
                        .iter()
                        .zip(&mut fetched)
                        .map(|((offset, _), part)| Ok((*offset, reader.unpack(&part)?)));
                    match work {
                        Work::Whole(plan) => made.push((maker.make(&plan, data)?, plan.file)),
                        Work::Fill(inode) => maker.fill_inode(inode, data)?,
                    }
                }
                progress.advance(bytes);
                Ok(made)
            })
            .await
        };
        let made = self.batches.push(task)?;
        self.number(made.unwrap_or_default());
        Ok(())
    }

    fn number(&mut self, made: impl IntoIterator<Item = (u64, u64)>) {
        for (inode, file) in made {
            let index = (inode - self.maker.files.top()) as usize;
            self.numbers.resize(self.numbers.len().max(index + 1), 0);
            self.numbers[index] = file;
        }
    }
}
