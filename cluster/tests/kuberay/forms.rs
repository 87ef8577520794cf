//! A manifest saved another way has the same findings, and what isn't one is refused at its place.

use serde_json::{Value, json};
use testkit::assert_has;

use crate::check::{FAULTY, MENDED, cluster};
use crate::{check, findings, mend, refusal};

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(to_bytes).collect()
}

#[test]
fn encodings_and_line_ends_change_no_finding_and_survive_the_fix() {
    let forms: [fn(&str) -> Vec<u8>; 8] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| text.trim_end().into(),
        |text| text.replace("spec:\n", "spec:  # 昇腾: “集群”\n").into(),
        |text| [b"# \xd6\xd0\xce\xc4 ", text.as_bytes()].concat(),
        |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    for (index, form) in forms.iter().enumerate() {
        assert_eq!(findings(form(FAULTY)), findings(FAULTY), "form {index}");
        assert_eq!(check(form(FAULTY)).mended, form(MENDED), "form {index}");
    }
}

#[test]
fn json_and_lists_have_the_same_findings_and_stay_json() {
    let object = |parameters: Value| {
        let container = json!({"resources": {"limits": {"huawei.com/Ascend910": "1"}}});
        let head = json!({"rayStartParams": parameters, "template": {"spec": {"containers": [container]}}});
        let spec = json!({"enableInTreeAutoscaling": true, "headGroupSpec": head});
        json!({"kind": "RayCluster", "metadata": {"annotations": {"a": "😀"}}, "spec": spec})
    };
    let forms: [fn(&Value) -> String; 6] = [
        |object| format!("{object}"),
        |object| format!("{object:#}").replace("  ", "\t"),
        |object| format!("{object}").replace('😀', r"\ud83d\ude00").replace('/', r"\/"),
        |object| format!("{:#}", json!({"kind": "List", "items": [{"kind": "Pod"}, object]})),
        |object| format!("{{\"kind\": \"Pod\"}}\n{object:#}\n"),
        |object| format!("[{object}]"),
    ];
    let parse = |text: &str| {
        let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        values.collect::<Result<Vec<_>, _>>().expect(text)
    };
    let [(_, in_yaml)] = &findings(cluster(r#"'{"NPU": 1}'"#))[..] else { panic!() };
    let right = "'{\"NPU\": 1}'";
    for form in forms {
        let split = form(&object(json!({"resources": "{\"NPU\": 1}"})));
        let line = split.lines().position(|line| line.contains("NPU")).unwrap() + 1;
        assert_eq!(findings(&split), [(line, in_yaml.clone())]);
        assert_eq!(mend(&split), form(&object(json!({"resources": right}))));
        for (before, after) in [
            (json!({}), json!({"resources": right})),
            (json!(null), json!({"resources": right})),
            (json!({"a": "b"}), json!({"a": "b", "resources": right})),
        ] {
            assert_eq!(parse(&mend(&form(&object(before)))), parse(&form(&object(after))));
        }
    }
}

#[test]
fn what_is_not_a_manifest_is_refused_with_its_place() {
    let layer = |n: u32| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    let bomb = "a0: &a0 x\n".to_owned() + &String::from_iter((1..30).map(layer));
    let link = |n: u32| format!("a{n}: &a{n} {{<<: *a{}}}\n", n - 1);
    let chain = "a0: &a0 {}\n".to_owned() + &String::from_iter((1..5000).map(link));
    for (input, expected) in [
        (cluster(r#""{"NPU": 1}""#), &["line 8, column 21", "Write this value as"][..]),
        ("kind: RayCluster\nspec:\n  a: b: c\n".to_owned(), &["line 3, column 7"]),
        ("kind: Pod\nnote: “a: b”\n".to_owned(), &["line 2", "curly"]),
        ("a: 1\n{{- if .Values.b }}\n".to_owned(), &["line 2", "helm template"]),
        ("a:\u{a0}b\nc: d\n".to_owned(), &["line 2", "no-break"]),
        ("```yaml\na: b\n```\n".to_owned(), &["line 1", "Markdown"]),
        ("// a\n{\n\"b\": 1}\n".to_owned(), &["line 3", "`//` comment"]),
        ("a: *nowhere\n".to_owned(), &["line 1, column 4"]),
        ("a: &a [*a]\n".to_owned(), &["line 1, column 8", "its own anchor"]),
        (bomb, &["line 7", "expands"]),
        (chain, &["line 201", "deep"]),
        ("[".repeat(100_000), &["line 1"]),
        ("\n".to_owned(), &["empty"]),
        ("\0\u{1}".to_owned(), &["UTF-8 text"]),
    ] {
        assert_has(&refusal(input), expected);
    }
}
