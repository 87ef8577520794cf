//! A manifest's bytes: their encoding, their lines, and changes to them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use super::yaml::SyntaxError;
use super::{Error, curly};

const LARGEST_MIB: usize = 64;
const BOM: &str = "\u{feff}";

#[derive(Clone, Copy)]
enum Encoding {
    Utf8 { bom: bool },
    Utf16 { big_endian: bool },
}

pub(super) struct Source {
    encoding: Encoding,
    /// The content without its BOM. It may hold comments in a legacy encoding, as kubectl allows.
    bytes: Vec<u8>,
    /// `bytes` with `?` for each one that is not UTF-8, so that both have the same offsets.
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub(super) fn read(input: impl Read) -> io::Result<Self> {
        let mut raw = Vec::new();
        input.take((LARGEST_MIB << 20) as u64 + 1).read_to_end(&mut raw)?;
        if raw.len() > LARGEST_MIB << 20 {
            return Err(io::Error::other(format!("it is over {LARGEST_MIB} MiB. Split it")));
        }
        let (encoding, bytes) = match raw.as_slice() {
            [0xff, 0xfe, rest @ ..] => from_utf16(rest, false)?,
            [0xfe, 0xff, rest @ ..] => from_utf16(rest, true)?,
            [0xef, 0xbb, 0xbf, rest @ ..] => (Encoding::Utf8 { bom: true }, rest.to_vec()),
            _ => (Encoding::Utf8 { bom: false }, raw),
        };
        if bytes.trim_ascii().is_empty() {
            return Err(io::Error::other("it is empty"));
        } else if bytes.contains(&0) {
            return Err(io::Error::other("it has NUL bytes. Save it as UTF-8 text"));
        }
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|_| '?'));
        }
        let breaks = text.match_indices(['\n', '\r']).map(|(at, _)| at);
        let starts = breaks.filter(|&at| !text[at..].starts_with("\r\n")).map(|at| at + 1);
        let line_starts = [0].into_iter().chain(starts).collect();
        Ok(Self { encoding, bytes, text, line_starts })
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    pub(super) fn explain(&self, SyntaxError { at, problem }: SyntaxError) -> Error {
        let line = self.line(at);
        let start = self.line_starts[line - 1];
        let text = self.text[start..].split(['\n', '\r']).next().unwrap_or_default();
        let column = text.char_indices().take_while(|(index, _)| start + index < at).count() + 1;
        // A key that lacks its plain space runs on into the next line, and fails there.
        let above = &self.text[self.line_starts[line.saturating_sub(2)]..start];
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

    pub(super) fn with_edits(&self, edits: &Edits) -> Vec<u8> {
        let bytes = edits.apply(&self.bytes);
        match self.encoding {
            Encoding::Utf8 { bom: false } => bytes,
            Encoding::Utf8 { bom: true } => [BOM.as_bytes(), &bytes].concat(),
            Encoding::Utf16 { big_endian } => {
                let to_bytes = if big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
                let text = BOM.to_owned() + &String::from_utf8_lossy(&bytes);
                text.encode_utf16().flat_map(to_bytes).collect()
            }
        }
    }
}

/// Windows PowerShell saves redirected output this way.
fn from_utf16(bytes: &[u8], big_endian: bool) -> io::Result<(Encoding, Vec<u8>)> {
    let from_bytes = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
    let (pairs, odd_byte) = bytes.as_chunks();
    let units = Vec::from_iter(pairs.iter().copied().map(from_bytes));
    let text = String::from_utf16(&units).ok().filter(|_| odd_byte.is_empty());
    let text = text.ok_or_else(|| io::Error::other("it is damaged UTF-16. Save it as UTF-8"))?;
    Ok((Encoding::Utf16 { big_endian }, text.into_bytes()))
}

/// New text for a range of bytes.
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

    pub(super) fn apply(&self, original: &[u8]) -> Vec<u8> {
        let mut edited = Vec::with_capacity(original.len());
        let mut copied = 0;
        for (&(start, end), text) in &self.0 {
            edited.extend(&original[copied..start]);
            edited.extend(text.as_bytes());
            copied = end;
        }
        edited.extend(&original[copied..]);
        edited
    }
}
