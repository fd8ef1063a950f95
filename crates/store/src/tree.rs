//! A tree of files, as one sorted map in a B-tree whose nodes are blobs.
//!
//! Files have numbers, and a directory's entries point at numbers. So a rename of a directory, a new name in a
//! huge one and a write to a huge file each change a leaf or two, and hard links need nothing special.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::{Blob, Result};

/// Roughly the bytes in a node. One has from a quarter to twice as many, unless it is the last of its height.
const NODE_WEIGHT: usize = 16 << 10;

/// A disk that is restored gives its new files numbers above the highest, and takes zero for none.
const FILES: std::ops::Range<u64> = 1..1 << 62;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tree {
    pub(crate) root: Blob,
    /// The number of the top directory.
    pub(crate) top: u64,
    /// The size of all data, without holes and before compression.
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) file: u64,
    pub(crate) part: Part,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Part {
    Attributes,
    Xattr(Vec<u8>),
    Name(Vec<u8>),
    /// From this offset.
    Data(u64),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Value {
    Attributes(Attributes),
    Xattr(Vec<u8>),
    /// The file that has the name.
    Name(u64),
    /// The stamp lets the pool that wrote it see that the bytes have not changed. To any other it means nothing.
    Data {
        blob: Blob,
        stamp: [u8; 8],
    },
    /// The node that starts with this key.
    Child(Blob),
}

pub(crate) type Entry = (Key, Value);

/// A leaf has height 0. The entries of any other are all children.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) height: u8,
    pub(crate) entries: Vec<Entry>,
}

impl Key {
    pub(crate) fn first_of(file: u64) -> Self {
        Self { file, part: Part::Attributes }
    }
}

impl Value {
    pub(crate) fn blob(&self) -> Option<Blob> {
        match self {
            Self::Data { blob, .. } | Self::Child(blob) => Some(*blob),
            _ => None,
        }
    }
}

impl Node {
    pub(crate) fn is_well_formed(&self) -> bool {
        let fits = |(key, value): &Entry| match (&key.part, value) {
            (_, Value::Child(_)) => self.height > 0,
            _ if self.height > 0 => false,
            (Part::Attributes, Value::Attributes(attributes)) => attributes.target.len() < 4096,
            (Part::Xattr(name), Value::Xattr(value)) => name.len() < 256 && value.len() <= 64 << 10,
            (Part::Name(name), Value::Name(_)) => name.len() < 256,
            (Part::Data(_), Value::Data { .. }) => true,
            _ => false,
        };
        !self.entries.is_empty()
            && self.entries.iter().all(fits)
            && self.entries.is_sorted_by(|one, next| one.0 < next.0)
            && self.entries.iter().all(|(key, _)| FILES.contains(&key.file))
    }
}

fn weight((key, value): &Entry) -> usize {
    let key = match &key.part {
        Part::Xattr(name) | Part::Name(name) => name.len(),
        _ => 0,
    };
    key + match value {
        Value::Attributes(attributes) => 32 + attributes.target.len(),
        Value::Xattr(data) => 8 + data.len(),
        Value::Name(_) => 8,
        Value::Data { .. } | Value::Child(_) => 72,
    }
}

pub(crate) trait Nodes {
    fn load(&mut self, blob: &Blob) -> Result<Arc<Node>>;
    fn store(&mut self, node: &Node) -> Result<Blob>;
}

/// Reads a tree in order. Moving a short way loads nothing.
pub(crate) struct Cursor {
    root: Option<Blob>,
    /// From the root down, each node with the place in it.
    path: Vec<(Blob, Arc<Node>, usize)>,
}

impl Cursor {
    pub(crate) fn new(root: Option<Blob>) -> Self {
        Self { root, path: Vec::new() }
    }

    /// The first entry whose key is at least `key`, or above it if `exclusive`, provided that it is of the same file.
    pub(crate) fn seek(
        &mut self,
        nodes: &mut impl Nodes,
        key: &Key,
        exclusive: bool,
    ) -> Result<Option<Entry>> {
        let (mut next, mut depth) = (self.root, 0);
        while let Some(blob) = next {
            if self.path.get(depth).is_none_or(|(loaded, ..)| *loaded != blob) {
                self.path.truncate(depth);
                self.path.push((blob, nodes.load(&blob)?, 0));
            }
            let (_, node, place) = &mut self.path[depth];
            let is_leaf = node.height == 0;
            *place = node
                .entries
                .partition_point(|(other, _)| other < key || (other == key && (exclusive || !is_leaf)));
            next = node.entries[place.saturating_sub(1)].1.blob().filter(|_| !is_leaf);
            // In a branch, this leaves the place at the child after the one that is entered.
            *place = (*place).max(usize::from(!is_leaf));
            depth += 1;
        }
        match self.path.iter().rev().find_map(|(_, node, place)| node.entries.get(*place)) {
            Some((found, _)) if found.file != key.file => Ok(None),
            Some((first, Value::Child(_))) => self.seek(nodes, &first.clone(), false),
            found => Ok(found.cloned()),
        }
    }
}

/// Makes a new tree from an old one and changes that come in order of key, and shares every node that none touches.
pub(crate) struct Editor {
    /// What is left of the old tree, the next at the end, each with the height of the node that it came from.
    rest: Vec<(u8, Entry)>,
    /// For each height, the entries that wait for a node, and their weight.
    pending: Vec<(Vec<Entry>, usize)>,
    /// The old root, until there is a change.
    untouched: Option<Blob>,
}

impl Editor {
    pub(crate) fn new(root: Option<Blob>) -> Self {
        Self { rest: Vec::new(), pending: Vec::new(), untouched: root }
    }

    /// Returns the value that the key had.
    pub(crate) fn set(
        &mut self,
        nodes: &mut impl Nodes,
        key: Key,
        value: Option<Value>,
    ) -> Result<Option<Value>> {
        if !FILES.contains(&key.file) {
            return Err(anyhow::anyhow!("the disk has run out of numbers for its files").into());
        }
        if let Some(root) = self.untouched.take() {
            self.open(nodes, &root)?;
        }
        self.copy_up_to(nodes, Some(&key))?;
        let old = self.rest.pop_if(|(_, (next, _))| *next == key).map(|(_, (_, value))| value);
        value.map_or(Ok(()), |value| self.push(nodes, 0, (key, value))).map(|()| old)
    }

    /// `None` if the tree is empty.
    pub(crate) fn finish(mut self, nodes: &mut impl Nodes) -> Result<Option<Blob>> {
        self.copy_up_to(nodes, None)?;
        for height in 0.. {
            match &self.pending[height..] {
                [] => break,
                [(only, _), above @ ..]
                    if height > 0 && only.len() == 1 && above.iter().all(|level| level.0.is_empty()) =>
                {
                    return Ok(only[0].1.blob());
                }
                [(entries, _), ..] => self.close(nodes, height, entries.len())?,
            }
        }
        Ok(self.untouched)
    }

    fn open(&mut self, nodes: &mut impl Nodes, blob: &Blob) -> Result<()> {
        let node = nodes.load(blob)?;
        self.rest.extend(node.entries.iter().rev().map(|entry| (node.height, entry.clone())));
        Ok(())
    }

    fn copy_up_to(&mut self, nodes: &mut impl Nodes, limit: Option<&Key>) -> Result<()> {
        let may_come_before = |(height, (first, _)): &mut (u8, Entry)| {
            limit.is_none_or(|limit| *first < *limit || (*height > 0 && first == limit))
        };
        while let Some((height, entry)) = self.rest.pop_if(may_come_before) {
            let height = usize::from(height);
            let ends_before =
                limit.is_none_or(|limit| self.rest.last().is_some_and(|(_, (next, _))| next <= limit));
            // Sharing it would close the nodes below, so those that would be small take from it instead.
            let mut below =
                self.pending.iter().take(height).map(|level| level.1).skip_while(|weight| *weight == 0);
            match entry.1 {
                Value::Child(blob) if !ends_before || below.any(|weight| weight < NODE_WEIGHT / 4) => {
                    self.open(nodes, &blob)?
                }
                _ => self.push(nodes, height, entry)?,
            }
        }
        Ok(())
    }

    fn push(&mut self, nodes: &mut impl Nodes, height: usize, entry: Entry) -> Result<()> {
        self.pending.resize_with(self.pending.len().max(height + 1), Default::default);
        (0..height).try_for_each(|below| self.close(nodes, below, self.pending[below].0.len()))?;
        self.append(nodes, height, entry)
    }

    fn append(&mut self, nodes: &mut impl Nodes, height: usize, entry: Entry) -> Result<()> {
        self.pending.resize_with(self.pending.len().max(height + 1), Default::default);
        let (entries, total) = &mut self.pending[height];
        *total += weight(&entry);
        entries.push(entry);
        if *total < 2 * NODE_WEIGHT {
            return Ok(());
        }
        let sums = entries.iter().scan(0, |sum, entry| Some(std::mem::replace(sum, *sum + weight(entry))));
        let count = sums.take_while(|sum| *sum < NODE_WEIGHT).count();
        self.close(nodes, height, count)
    }

    /// Makes a node of the first `count` entries that wait at this height.
    fn close(&mut self, nodes: &mut impl Nodes, height: usize, count: usize) -> Result<()> {
        let (waiting, total) = &mut self.pending[height];
        let entries: Vec<_> = waiting.drain(..count).collect();
        *total -= entries.iter().map(weight).sum::<usize>();
        let Some((first, _)) = entries.first().cloned() else { return Ok(()) };
        let child = nodes.store(&Node { height: height as u8, entries })?;
        self.append(nodes, height + 1, (first, Value::Child(child)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::blob::{Hash, PackId};

    #[derive(Default)]
    struct Memory(Vec<Arc<Node>>);

    impl Nodes for Memory {
        fn load(&mut self, blob: &Blob) -> Result<Arc<Node>> {
            Ok(self.0[blob.offset as usize].clone())
        }

        fn store(&mut self, node: &Node) -> Result<Blob> {
            assert!(node.is_well_formed());
            self.0.push(Arc::new(Node { height: node.height, entries: node.entries.clone() }));
            Ok(Blob {
                hash: Hash::of(b""),
                pack: PackId::new(false),
                offset: self.0.len() as u32 - 1,
                length: 1,
                size: 1,
            })
        }
    }

    fn leaves(nodes: &mut Memory, blob: Blob) -> Vec<Vec<Entry>> {
        let node = nodes.load(&blob).unwrap();
        match node.height {
            0 => vec![node.entries.clone()],
            _ => node.entries.iter().flat_map(|(_, child)| leaves(nodes, child.blob().unwrap())).collect(),
        }
    }

    #[test]
    fn any_edits_give_what_a_plain_map_gives_and_a_few_touch_few_nodes() {
        let (mut random, mut nodes) = (StdRng::seed_from_u64(4), Memory::default());
        let (mut model, mut root) = (BTreeMap::new(), None);
        // Long names make the tree deep.
        let key =
            |number: u64| Key { file: 1 + number / 50, part: Part::Name(format!("{number:0250}").into()) };
        for round in 0..60 {
            let (count, kept) = [(20_000, 0.9), (1, 0.5), (3, 0.5), (300, 0.5), (60_000, 0.01)][round % 5];
            let edits: BTreeMap<_, _> = (0..count / (1 + round / 5 * 3).min(count))
                .map(|_| (random.random_range(..20_000), random.random_bool(kept).then(|| random.random())))
                .collect();
            let (mut editor, before) = (Editor::new(root), nodes.0.len());
            for (number, value) in edits {
                let new = value.map(Value::Name);
                let expected = match new.clone() {
                    Some(value) => model.insert(key(number), value),
                    None => model.remove(&key(number)),
                };
                assert_eq!(editor.set(&mut nodes, key(number), new).unwrap(), expected);
            }
            root = editor.finish(&mut nodes).unwrap();
            assert!(count > 3 || nodes.0.len() - before <= 4 * count + 2, "round {round}");

            let found = leaves(&mut nodes, root.unwrap());
            assert!(
                found
                    .iter()
                    .rev()
                    .skip(1)
                    .all(|leaf| leaf.iter().map(weight).sum::<usize>() >= NODE_WEIGHT / 4)
            );
            assert!(found.concat().into_iter().eq(model.clone()), "round {round}");
            let mut cursor = Cursor::new(root);
            for _ in 0..200 {
                let (sought, exclusive) = (key(random.random_range(..20_000)), random.random::<bool>());
                let mut later =
                    model.range(sought.clone()..).filter(|(key, _)| !exclusive || **key != sought);
                let expected = later.next().filter(|(key, _)| key.file == sought.file);
                let expected = expected.map(|(key, value)| (key.clone(), value.clone()));
                assert_eq!(cursor.seek(&mut nodes, &sought, exclusive).unwrap(), expected);
            }
        }
    }
}
