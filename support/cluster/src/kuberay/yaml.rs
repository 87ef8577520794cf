//! YAML and JSON as a tree that remembers where each node was written.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, StructureStyle};
use serde::de::IgnoredAny;

use super::curly;

/// How much aliases may add to the input, in nodes and 64-byte pieces of text.
pub(super) const MOST_EXPANSION: usize = 1_000_000;
const DEEPEST: usize = 200;

pub(super) struct SyntaxError {
    pub(super) at: usize,
    pub(super) problem: String,
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) documents: Vec<Node>,
    /// The spans of the nodes that aliases refer to.
    pub(super) shared: Vec<Range<usize>>,
    pub(super) expansion: usize,
}

#[derive(Clone)]
pub(super) struct Node {
    value: Rc<Value>,
    /// Where the content is written, which for an alias is at its anchor.
    pub(super) span: Range<usize>,
    /// Where the `*name` is written, if this is one.
    pub(super) alias: Option<Range<usize>>,
    pub(super) has_anchor: bool,
    expanded_size: usize,
    depth: usize,
}

enum Value {
    Scalar { text: String, plain: bool },
    List(Vec<Node>),
    Map { entries: Vec<Entry>, flow: bool },
}

pub(super) struct Entry {
    pub(super) key: Node,
    pub(super) value: Node,
}

impl Entry {
    pub(super) fn name(&self) -> &str {
        self.key.text().unwrap_or_default()
    }

    /// Where a fault in the value is to be mended.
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

    /// The entries that count, in the order of the text: merged ones too, and each key once.
    pub(super) fn entries(&self) -> Vec<&Entry> {
        let (mut entries, mut names) = (Vec::new(), HashSet::new());
        self.list_strongest_first(&mut entries);
        entries.retain(|entry| names.insert(entry.name()));
        entries.sort_by_key(|entry| entry.key.span.start);
        entries
    }

    fn list_strongest_first<'a>(&'a self, list: &mut Vec<&'a Entry>) {
        let is_merge = |entry: &&Entry| entry.key.plain() == Some("<<");
        list.extend(self.own_entries().iter().rev().filter(|entry| !is_merge(entry)));
        for Entry { value, .. } in self.own_entries().iter().filter(is_merge) {
            value.items().iter().chain([value]).for_each(|map| map.list_strongest_first(list));
        }
    }

    pub(super) fn entry(&self, key: &str) -> Option<&Entry> {
        let mut entries = Vec::new();
        self.list_strongest_first(&mut entries);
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

    /// The text that stands for this node in its parent.
    pub(super) fn site(&self) -> Range<usize> {
        self.alias.as_ref().unwrap_or(&self.span).clone()
    }
}

pub(super) fn parse(text: &str) -> Result<Stream, SyntaxError> {
    parse_masked(text, text)
}

/// Takes the structure from `masked`, which has the same offsets, and plain scalars from `text`.
pub(super) fn parse_masked(text: &str, masked: &str) -> Result<Stream, SyntaxError> {
    let mut builder = Builder { text, ..Builder::default() };
    for part in json_values(masked).unwrap_or_else(|| Vec::from_iter(Some(0..masked.len()))) {
        let offset =
            |marker: &granit_parser::Marker| part.start + marker.byte_offset().unwrap_or(0);
        for event in Parser::new_from_str(&masked[part.clone()]) {
            let (event, span) = event.map_err(|error| SyntaxError {
                at: offset(error.marker()),
                problem: format!("this is not YAML: {}", error.info()),
            })?;
            let span = offset(&span.start)..offset(&span.end);
            let at = span.start;
            builder.take(event, span).map_err(|problem| SyntaxError { at, problem })?;
        }
    }
    builder.stream.shared.sort_by_key(|span| (span.start, span.end));
    builder.stream.shared.dedup();
    Ok(builder.stream)
}

/// kubectl also reads JSON values one after another, as `jq` prints them, which is not YAML.
fn json_values(text: &str) -> Option<Vec<Range<usize>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next() {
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
        if node.has_anchor {
            self.anchors.insert(anchor, node.clone());
        }
        let parent = self.open.last_mut().map(|parent| &mut parent.children);
        parent.unwrap_or(&mut self.stream.documents).push(node);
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
        let expanded_size = 1 + text.len() / 64;
        let plain = matches!(style, ScalarStyle::Plain { .. }) && !tagged;
        let value = Rc::new(Value::Scalar { text: text.to_owned(), plain });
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
        self.stream.expansion += target.expanded_size;
        if self.stream.expansion > MOST_EXPANSION {
            return Err(format!(
                "with this alias the input expands to over {MOST_EXPANSION} nodes. Nest fewer aliases"
            ));
        }
        self.stream.shared.push(target.span.clone());
        Ok(Node { alias: Some(span), ..target.clone() })
    }
}

impl Collection {
    fn close(self, is_map: bool, end: usize) -> Node {
        let Self { start, flow, children, .. } = self;
        let end = children.last().filter(|_| !flow).map_or(end, |last| last.site().end);
        let expanded_size = 1 + children.iter().map(|child| child.expanded_size).sum::<usize>();
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        let value = if is_map {
            let mut children = children.into_iter();
            let next = || Some(Entry { key: children.next()?, value: children.next()? });
            Value::Map { entries: std::iter::from_fn(next).collect(), flow }
        } else {
            Value::List(children)
        };
        let (value, span) = (Rc::new(value), start..end.max(start));
        Node { value, span, alias: None, has_anchor: false, expanded_size, depth }
    }
}
