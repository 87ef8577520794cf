//! A manifest's bytes: their text, their lines, and changes to them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use encoding_rs::{Encoding, UTF_8, UTF_16BE};

use super::yaml::SyntaxError;
use super::{Error, curly};

const LARGEST_MIB: usize = 64;

pub(super) struct Source {
    bytes: Vec<u8>,
    encoding: &'static Encoding,
    pub(super) text: String,
}

impl Source {
    pub(super) fn read(input: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.take((LARGEST_MIB << 20) as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > LARGEST_MIB << 20 {
            return Err(io::Error::other(format!("it is over {LARGEST_MIB} MiB. Split it")));
        }
        let (text, encoding, is_damaged) = UTF_8.decode(&bytes);
        if text.trim_ascii().is_empty() {
            return Err(io::Error::other("it is empty"));
        } else if text.contains('\0') || is_damaged && encoding != UTF_8 {
            return Err(io::Error::other("it is binary or damaged. Save it as UTF-8 text"));
        }
        Ok(Self { text: text.into_owned(), encoding, bytes })
    }

    fn line_starts(&self) -> impl Iterator<Item = usize> {
        let breaks = self.text.match_indices(['\n', '\r']).map(|(at, _)| at);
        breaks.filter(|&at| !self.text[at..].starts_with("\r\n")).map(|at| at + 1)
    }

    /// Gives the line, from 1, of each of a rising series of offsets.
    pub(super) fn line_counter(&self) -> impl FnMut(usize) -> usize {
        let (mut starts, mut line) = (self.line_starts().peekable(), 1);
        move |offset| {
            while starts.next_if(|&start| start <= offset).is_some() {
                line += 1;
            }
            line
        }
    }

    /// Adds the line, the column and a likely remedy to a parser's error.
    pub(super) fn explain(&self, SyntaxError { at, problem }: SyntaxError) -> Error {
        let starts = self.line_starts().take_while(|&start| start <= at);
        let (line, start_above, start) =
            starts.fold((1, 0, 0), |(line, _, above), start| (line + 1, above, start));
        let text = self.text[start..].split(['\n', '\r']).next().unwrap_or_default();
        let column = text.char_indices().take_while(|(index, _)| start + index < at).count() + 1;
        // A key that lacks its plain space runs on into the next line, and fails there.
        let above = &self.text[start_above..start];
        let hint = if text.contains(curly::is_quote) {
            ". Replace the curly quotes with straight ones"
        } else if [text, above].iter().any(|text| text.contains(['\u{a0}', '\u{3000}'])) {
            ". Replace the no-break or wide spaces, here or just above, with plain ones"
        } else if text.starts_with("```") {
            ". Remove the Markdown fence"
        } else if [text, above, &self.text].iter().any(|text| text.trim_start().starts_with("//")) {
            ". Remove the `//` comment, which neither JSON nor YAML allows"
        } else if text.trim_start().starts_with("resources:") {
            r#". Write this value as "'{\"NPU\": 1}'""#
        } else if text.contains("{{") {
            ". If this is a Helm template, check the output of `helm template` instead"
        } else {
            ""
        };
        Error::Syntax { line, column, problem: problem + hint }
    }

    /// The input with these edits, and with every other byte as it came.
    pub(super) fn with_edits(&self, edits: &Edits) -> Vec<u8> {
        let bom_length = Encoding::for_bom(&self.bytes).map_or(0, |(_, length)| length);
        let (bom, mut rest) = self.bytes.split_at(bom_length);
        let mut edited = bom.to_vec();
        if self.encoding != UTF_8 {
            let unit = if self.encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
            edited.extend(edits.apply(&self.text).encode_utf16().flat_map(unit));
            return edited;
        }
        // The text has a replacement character where a comment is in a legacy encoding, so copy
        // from the input, counting characters.
        let mut widths = rest.utf8_chunks().flat_map(|chunk| {
            let invalid = Some(chunk.invalid().len()).filter(|&length| length > 0);
            chunk.valid().chars().map(char::len_utf8).chain(invalid)
        });
        let mut done = 0;
        for (&(start, end), text) in &edits.0 {
            let [kept, replaced] = [done..start, start..end]
                .map(|range| widths.by_ref().take(self.text[range].chars().count()).sum::<usize>());
            edited.extend(rest[..kept].iter().chain(text.as_bytes()));
            (rest, done) = (&rest[kept + replaced..], end);
        }
        edited.extend(rest);
        edited
    }
}

/// New text for a range of the manifest's text.
#[derive(Clone)]
pub(super) struct Edit {
    pub(super) range: Range<usize>,
    pub(super) text: String,
}

/// Edits that don't overlap. Of two that would, the first stays.
#[derive(Default)]
pub(super) struct Edits(BTreeMap<(usize, usize), String>);

impl Edits {
    pub(super) fn add(&mut self, Edit { range, text }: Edit) {
        let before = self.0.range(..(range.end, 0)).next_back();
        if before.is_none_or(|(&(_, end), _)| end <= range.start) {
            self.0.entry((range.start, range.end)).or_insert(text);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn apply(&self, original: &str) -> String {
        let (mut edited, mut done) = (String::new(), 0);
        for (&(start, end), text) in &self.0 {
            edited.extend([&original[done..start], text]);
            done = end;
        }
        edited + &original[done..]
    }
}
