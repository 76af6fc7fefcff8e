//! An explanation for a terminal. Nothing that a pod or an event says can move the cursor or begin a line.

use ferrolet_rules::timeline::{Span, Timeline, span_of_time};

use crate::{Explanation, Source};

const BAR_WIDTH: usize = 40;
/// A probe's output can be ten times this. The JSON has all of it.
const LONGEST_DETAIL: usize = 1000;

/// Control characters, and those that reorder or break a line.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same text as one line that a terminal only prints.
pub fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.trim_end().chars() {
        match character {
            '\n' | '\t' => line.push(' '),
            _ if is_unsafe(character) => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    line
}

impl Explanation {
    /// The text of `--json`.
    pub fn json(&self) -> String {
        let mut safe = String::new();
        // JSON itself escapes only the controls below a space. The others can be nowhere but in a string.
        for character in serde_json::to_string_pretty(self).unwrap_or_default().chars() {
            match character {
                _ if character != '\n' && is_unsafe(character) => safe += &format!("\\u{:04x}", u32::from(character)),
                _ => safe.push(character),
            }
        }
        safe
    }

    /// The text for people.
    pub fn text(&self) -> String {
        let Self { namespace, name, phase, .. } = self;
        let place = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        let source = if self.source == Source::Agent { "the agent on this machine" } else { "the API server" };
        let mut lines = vec![format!("{namespace}/{name} is {phase}{place}, says {source}."), String::new()];
        for wait in &self.waits {
            lines.push(wait.summary.clone());
            if let Some(detail) = &wait.detail {
                let (shown, rest) = detail.split_at(detail.floor_char_boundary(LONGEST_DETAIL));
                lines.push(format!("  Why:  {shown}{}", if rest.is_empty() { "" } else { "..." }));
            }
            lines.extend(wait.next.as_ref().map(|next| format!("  Next: {next}")));
        }
        if let Some(timeline) = &self.timeline {
            lines.extend([String::new(), timeline.summary() + "."]);
            lines.extend(waterfall(timeline));
        }
        if !self.notes.is_empty() {
            lines.push(String::new());
            lines.extend(self.notes.iter().map(|note| format!("Note: {note}")));
        }
        Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
    }
}

fn waterfall(timeline: &Timeline) -> Vec<String> {
    let labels = Vec::from_iter(timeline.stages.iter().map(|span| printable(&span.label())));
    // The limit is above the longest real label, and keeps a made-up one from padding every row.
    let Some(width) = labels.iter().map(|label| label.chars().count().clamp("STAGE".len(), 80)).max() else {
        return Vec::new();
    };
    let row = |(span, label): (&Span, &String)| {
        let end = span.end_ms.unwrap_or(timeline.elapsed_ms);
        let (begin, took) = (span_of_time(span.begin_ms), span_of_time(end.saturating_sub(span.begin_ms)));
        format!("  {label:width$}  {begin:>7}  {took:>7}  |{}|", bar(span, timeline.elapsed_ms))
    };
    let heading = format!("  {:width$}  {:>7}  {:>7}", "STAGE", "BEGAN", "TOOK");
    [heading].into_iter().chain(timeline.stages.iter().zip(&labels).map(row)).collect()
}

/// Each stage fills at least one cell. One that has not ended is an arrow to the edge.
fn bar(span: &Span, whole_ms: u64) -> String {
    let cell = |ms: u64| {
        let cell = ms.saturating_mul(BAR_WIDTH as u64) / whole_ms.max(1);
        usize::try_from(cell).unwrap_or(BAR_WIDTH).min(BAR_WIDTH)
    };
    let first = cell(span.begin_ms).min(BAR_WIDTH - 1);
    let filled = match span.end_ms {
        Some(end) => "#".repeat(cell(end).saturating_sub(first).max(1)),
        None => "-".repeat(BAR_WIDTH - 1 - first) + ">",
    };
    format!("{:BAR_WIDTH$}", " ".repeat(first) + &filled)
}

#[cfg(test)]
mod tests {
    use ferrolet_rules::timeline::{Remark, Stage};
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, container, evidence, remark, timeline};

    fn creating() -> Value {
        json!({"status": {"containerStatuses": [container("app", json!({"waiting": {}}), false)]}})
    }

    #[test]
    fn a_stuck_pod_shows_its_stages_up_to_now() {
        let stages = [
            (Stage::Admission, "", 0, Some(1)),
            (Stage::Volume, "data", 1, None),
            (Stage::Pull, "app", 2000, Some(5000)),
        ];
        let missing = remark("FailedMount", None, "MountVolume.SetUp failed for volume \"data\" : gone");
        let explanation = Explanation::new(evidence(creating(), vec![missing], Some(timeline(&stages))), at(10));
        let expected = r#"shop/web is Pending on n1, says the API server.

It waits for volume data.
  Why:  MountVolume.SetUp failed for volume "data" : gone
  Next: See whether the volume's source exists. The node keeps trying.

Not ready after 10.0s; unfinished: volume data.
  STAGE          BEGAN     TOOK
  admission        0ms      1ms  |#                                       |
  volume data      1ms     9.9s  |--------------------------------------->|
  pull app        2.0s     3.0s  |        ############                    |"#;
        assert_eq!(explanation.text(), expected);
        let json: Value = serde_json::from_str(&explanation.json()).unwrap();
        assert_eq!([&json["version"], &json["waits"][0]["reason"]], [&json!(1), &json!("Volume")]);
        assert_eq!(
            json["timeline"]["stages"][1],
            json!({"stage": "volume", "name": "data", "beginMs": 1, "endMs": null})
        );
    }

    #[test]
    fn a_pod_without_a_timeline_gets_an_estimate() {
        let since = |kind: &str, second| json!({"type": kind, "status": "True", "lastTransitionTime": at(second)});
        let pod = json!({
            "spec": {"containers": [{"name": "app", "readinessProbe": {}}]},
            "status": {
                "phase": "Running",
                "startTime": at(4),
                "conditions": [since("PodReadyToStartContainers", 9), since("ContainersReady", 14), since("Ready", 14)],
                "containerStatuses": [container("app", json!({"running": {"startedAt": at(9)}}), true)],
            },
        });
        let event = |reason, second| Remark { time: at(second), ..remark(reason, Some("app"), "") };
        let text = Explanation::new(evidence(pod, vec![event("Pulling", 5), event("Pulled", 8)], None), at(99)).text();
        let rows = "Became ready in 10.0s; longest: readiness app (5.0s).
  STAGE            BEGAN     TOOK
  sandbox            0ms     1.0s  |####                                    |
  pull app          1.0s     3.0s  |    ############                        |
  start app         4.0s     1.0s  |                ####                    |
  readiness app     5.0s     5.0s  |                    ####################|";
        for part in [rows, "No event holds a timeline", "estimated in whole seconds", "reached its node 4.0s after"] {
            assert!(text.contains(part), "no `{part}` in:\n{text}");
        }
    }

    #[test]
    fn odd_text_and_odd_times_are_only_printed() {
        let odd = "a\u{1b}[2J\u{9b}b\r\nc\u{202e}\u{7f}";
        let stages = [
            (Stage::Volume, odd, u64::MAX, None),
            (Stage::Pull, odd, 9, Some(0)),
            (Stage::Init, "", 0, Some(u64::MAX)),
        ];
        let remarks = vec![remark("FailedMount", None, odd)];
        let explanation = Explanation::new(evidence(creating(), remarks, Some(timeline(&stages))), at(0));
        for output in [explanation.text(), explanation.json()] {
            assert!(output.chars().all(|character| character == '\n' || matches!(character, ' '..='~')), "{output:?}");
        }
        assert!(explanation.text().contains(r"Why:  a\u{1b}[2J\u{9b}b\r c\u{202e}\u{7f}"));
        assert_eq!(serde_json::from_str::<Value>(&explanation.json()).unwrap()["waits"][0]["detail"], odd);
    }
}
