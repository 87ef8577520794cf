//! YAML and JSON as a tree that remembers where each node was written.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, StructureStyle};
use serde::de::IgnoredAny;

use super::curly;
use super::review::shorten;

/// 64 MiB of manifests as compact JSON have fewer, and a tree of this many takes about 1 GiB.
const MOST_NODES: usize = 8_000_000;
/// The most children of one list or map. 64 MiB hold fewer objects than this.
const MOST_CHILDREN: usize = 1_000_000;
/// How much aliases may add beyond the input's own size, in nodes and 64-byte pieces of text.
pub(super) const MOST_EXPANSION: usize = 1_000_000;
const DEEPEST: u8 = 200;

#[derive(Clone)]
pub(super) struct SyntaxError {
    pub(super) at: usize,
    pub(super) problem: String,
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) documents: Vec<Node>,
    /// The spans of the nodes that aliases refer to, in order, with none inside another.
    pub(super) shared: Vec<Range<usize>>,
    pub(super) nodes: usize,
    /// What the aliases add, in the units of [`MOST_EXPANSION`].
    pub(super) expansion: usize,
}

#[derive(Clone)]
pub(super) struct Node {
    value: Rc<Value>,
    /// Where the content is written, which for an alias is at its anchor.
    pub(super) span: Range<usize>,
    /// Where the `*name` is written, if this is one. The box keeps other nodes small.
    pub(super) alias: Option<Box<Range<usize>>>,
    pub(super) has_anchor: bool,
    expanded_size: u32,
    depth: u8,
}

enum Value {
    Scalar { text: Box<str>, plain: bool },
    List(Box<[Node]>),
    Map { entries: Box<[Entry]>, flow: bool },
}

pub(super) struct Entry {
    pub(super) key: Node,
    pub(super) value: Node,
}

impl Entry {
    pub(super) fn name(&self) -> &str {
        self.key.text().unwrap_or_default()
    }

    /// Where to report a fault in the value: at the key, or for an alias at its anchor.
    pub(super) fn at(&self) -> usize {
        if self.value.alias.is_some() { self.value.span.start } else { self.key.span.start }
    }
}

impl Node {
    /// A scalar's text, without the curly quotes that were meant to enclose it.
    pub(super) fn text(&self) -> Option<&str> {
        let Value::Scalar { text, plain } = &*self.value else { return None };
        Some(curly::inside(text).filter(|_| *plain).unwrap_or(text))
    }

    /// A scalar's text, if it has neither quotes nor a tag.
    pub(super) fn plain(&self) -> Option<&str> {
        let Value::Scalar { text, plain: true } = &*self.value else { return None };
        Some(text)
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.plain(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    pub(super) fn is_map(&self) -> bool {
        matches!(*self.value, Value::Map { .. })
    }

    pub(super) fn is_flow_map(&self) -> bool {
        matches!(*self.value, Value::Map { flow: true, .. })
    }

    pub(super) fn items(&self) -> &[Node] {
        if let Value::List(items) = &*self.value { items } else { &[] }
    }

    /// The entries as they are written, with `<<` as one of them.
    pub(super) fn own_entries(&self) -> &[Entry] {
        if let Value::Map { entries, .. } = &*self.value { entries } else { &[] }
    }

    /// The entries as a reader sees them, in the order of the text: merged ones too, each key once.
    pub(super) fn entries(&self) -> Vec<&Entry> {
        let (mut entries, mut names) = (Vec::new(), HashSet::new());
        self.list_by_precedence(&mut entries);
        entries.retain(|entry| names.insert(entry.name()));
        entries.sort_by_key(|entry| entry.key.span.start);
        entries
    }

    /// Of two entries with one key, the later wins, and a map's own wins over a merged one.
    fn list_by_precedence<'a>(&'a self, list: &mut Vec<&'a Entry>) {
        let is_merge = |entry: &&Entry| entry.key.plain() == Some("<<");
        list.extend(self.own_entries().iter().rev().filter(|entry| !is_merge(entry)));
        for Entry { value, .. } in self.own_entries().iter().filter(is_merge) {
            value.items().iter().chain([value]).for_each(|map| map.list_by_precedence(list));
        }
    }

    pub(super) fn entry(&self, key: &str) -> Option<&Entry> {
        let mut entries = Vec::new();
        self.list_by_precedence(&mut entries);
        entries.into_iter().find(|entry| entry.name() == key)
    }

    /// The node at this path of keys, unless it is null.
    pub(super) fn get(&self, path: &[&str]) -> Option<&Node> {
        let found = path.iter().try_fold(self, |node, key| Some(&node.entry(key)?.value));
        found.filter(|node| !node.is_null())
    }

    pub(super) fn text_at(&self, path: &[&str]) -> Option<&str> {
        self.get(path)?.text()
    }

    pub(super) fn items_at(&self, path: &[&str]) -> &[Node] {
        self.get(path).map_or(&[], Node::items)
    }

    pub(super) fn entries_at(&self, path: &[&str]) -> Vec<&Entry> {
        self.get(path).map(Node::entries).unwrap_or_default()
    }

    pub(super) fn number_at(&self, path: &[&str]) -> Option<f64> {
        number(self.text_at(path)?)
    }

    /// Whether the value is one of the words for true in YAML 1.1, which kubectl reads.
    pub(super) fn is_true_at(&self, path: &[&str]) -> bool {
        let is_true =
            |text| ["true", "yes", "on", "y"].iter().any(|w| w.eq_ignore_ascii_case(text));
        self.text_at(path).is_some_and(is_true)
    }

    /// Where this node stands in its parent, which for an alias is not where its content is.
    pub(super) fn site(&self) -> Range<usize> {
        self.alias.as_deref().unwrap_or(&self.span).clone()
    }
}

pub(super) fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// For YAML inside a string, `outer_nodes` is the size of the tree around it, which counts
/// towards the same limit.
pub(super) fn parse(text: &str, outer_nodes: usize) -> Result<Stream, SyntaxError> {
    parse_as(text, text, outer_nodes)
}

/// Takes the structure from `blanked`, which has the same offsets, and plain scalars from `text`.
pub(super) fn parse_as(text: &str, blanked: &str, nodes: usize) -> Result<Stream, SyntaxError> {
    let stream = Stream { nodes, ..Stream::default() };
    let mut builder = Builder { text, stream, ..Builder::default() };
    let options = granit_parser::options! { emit_comments: false };
    for part in json_values(blanked).unwrap_or_else(|| Vec::from_iter(Some(0..text.len()))) {
        let offset =
            |marker: &granit_parser::Marker| part.start + marker.byte_offset().unwrap_or(0);
        for event in Parser::new_from_str_with_options(&blanked[part.clone()], options.clone()) {
            let (event, span) = event.map_err(|error| SyntaxError {
                at: offset(error.marker()),
                problem: format!("this is not YAML: {}", shorten(error.info())),
            })?;
            let span = offset(&span.start)..offset(&span.end);
            let at = span.start;
            builder.take(event, span).map_err(|problem| SyntaxError { at, problem })?;
        }
    }
    builder.stream.shared.sort_by_key(|span| (span.start, Reverse(span.end)));
    builder.stream.shared.dedup_by(|inner, outer| inner.end <= outer.end);
    Ok(builder.stream)
}

/// kubectl also reads JSON values one after another, as `jq` prints them, which is not YAML.
fn json_values(text: &str) -> Option<Vec<Range<usize>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next().filter(|_| parts.len() <= MOST_CHILDREN) {
        value.ok()?;
        parts.push(start..values.byte_offset());
        start = values.byte_offset();
    }
    Some(parts)
}

#[derive(Default)]
struct Builder<'a> {
    text: &'a str,
    stream: Stream,
    open: Vec<Collection>,
    anchors: HashMap<usize, Node>,
}

struct Collection {
    start: usize,
    anchor: usize,
    flow: bool,
    children: Vec<Node>,
}

impl Builder<'_> {
    fn take(&mut self, event: Event, span: Range<usize>) -> Result<(), String> {
        let (node, anchor) = match event {
            Event::SequenceStart { style, anchor_id: anchor, .. }
            | Event::MappingStart { style, anchor_id: anchor, .. } => {
                let flow = style == StructureStyle::Flow;
                self.open.push(Collection { start: span.start, anchor, flow, children: vec![] });
                return Ok(());
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(collection) = self.open.pop() else { return Ok(()) };
                let anchor = collection.anchor;
                (collection.close(matches!(event, Event::MappingEnd { .. }), span.end), anchor)
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                (self.scalar(&value, style, tag.is_some(), span), anchor_id)
            }
            Event::Alias { anchor_id, .. } => (self.alias(anchor_id, span)?, 0),
            _ => return Ok(()),
        };
        if node.depth > DEEPEST {
            return Err(format!("this is nested more than {DEEPEST} deep, as no manifest is"));
        }
        let node = Node { has_anchor: anchor != 0, ..node };
        // An anchor takes about as much memory as three more nodes.
        self.stream.nodes += if node.has_anchor { 4 } else { 1 };
        if self.stream.nodes > MOST_NODES {
            return Err(format!("the input has over {MOST_NODES} keys and values. Split it"));
        }
        if node.has_anchor {
            self.anchors.insert(anchor, node.clone());
        }
        let parent = self.open.last_mut().map(|parent| &mut parent.children);
        let siblings = parent.unwrap_or(&mut self.stream.documents);
        if siblings.len() == MOST_CHILDREN {
            return Err(format!("this list or map has over {MOST_CHILDREN} items. Split it"));
        }
        siblings.push(node);
        Ok(())
    }

    fn scalar(&self, value: &str, style: ScalarStyle, tagged: bool, span: Range<usize>) -> Node {
        let (mut text, mut span) = (value, span);
        let written = self.text.get(span.clone()).unwrap_or_default();
        match style {
            ScalarStyle::Plain { .. } if curly::inside(written).is_some() => text = written,
            ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. } => {
                span = self.with_header(span)
            }
            _ => {}
        }
        let expanded_size = 1 + (text.len() / 64) as u32;
        let plain = matches!(style, ScalarStyle::Plain { .. }) && !tagged;
        let value = Rc::new(Value::Scalar { text: text.into(), plain });
        Node { value, span, alias: None, has_anchor: false, expanded_size, depth: 0 }
    }

    /// A block scalar from its `|` or `>` to its last character.
    fn with_header(&self, content: Range<usize>) -> Range<usize> {
        let key = self.open.last().and_then(|parent| parent.children.last());
        let after_key = key.map_or(content.start, |key| key.site().end);
        let header = self.text.get(after_key..content.start).and_then(|gap| gap.find(['|', '>']));
        let start = header.map_or(content.start, |header| after_key + header);
        start..start + self.text.get(start..content.end).unwrap_or_default().trim_end().len()
    }

    fn alias(&mut self, anchor: usize, span: Range<usize>) -> Result<Node, String> {
        let target = self.anchors.get(&anchor).ok_or("this alias is inside its own anchor")?;
        self.stream.expansion += target.expanded_size as usize;
        if self.stream.expansion > MOST_EXPANSION + self.stream.nodes {
            return Err(format!(
                "with this alias the input expands by over {MOST_EXPANSION} nodes. Nest fewer aliases"
            ));
        }
        self.stream.shared.push(target.span.clone());
        Ok(Node { alias: Some(span.into()), ..target.clone() })
    }
}

impl Collection {
    fn close(self, is_map: bool, end: usize) -> Node {
        let Self { start, flow, children, .. } = self;
        let end = children.last().filter(|_| !flow).map_or(end, |last| last.site().end);
        let expanded_size = 1 + children.iter().map(|child| child.expanded_size).sum::<u32>();
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        let value = if is_map {
            let mut children = children.into_iter();
            let next = || Some(Entry { key: children.next()?, value: children.next()? });
            Value::Map { entries: std::iter::from_fn(next).collect(), flow }
        } else {
            Value::List(children.into())
        };
        let (value, span) = (Rc::new(value), start..end.max(start));
        Node { value, span, alias: None, has_anchor: false, expanded_size, depth }
    }
}
