//! What the doctor found, and what it comes to.

use std::fmt::{self, Display};

/// What a finding means for a swap to ferrolet. The numbers are exit codes; 1 is for a doctor that could not run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Safe = 0,
    /// The node would work, but something would restart or go undone.
    Caution = 2,
    /// The node or a pod would not work, or there is no telling.
    Unsafe = 3,
}

#[derive(Default)]
pub struct Report {
    /// What was looked at.
    facts: Vec<String>,
    /// Each with its subject and cause, and what to change.
    findings: Vec<(Verdict, String, &'static str)>,
    /// What the stock kubelet would do on its return. None if the pods are not known.
    swap_back: Option<Vec<String>>,
}

impl Report {
    pub fn fact(&mut self, fact: impl Display) {
        self.facts.push(plain(fact));
    }

    pub fn caution(&mut self, finding: impl Display, remedy: &'static str) {
        self.findings.push((Verdict::Caution, plain(finding), remedy));
    }

    pub fn danger(&mut self, finding: impl Display, remedy: &'static str) {
        self.findings.push((Verdict::Unsafe, plain(finding), remedy));
    }

    /// Records a failure as a danger.
    pub fn require<T>(&mut self, outcome: Result<T, impl Into<anyhow::Error>>, remedy: &'static str) -> Option<T> {
        outcome.map_err(|error| self.danger(ferrolet_backend::error_chain(&*error.into()), remedy)).ok()
    }

    pub fn swap_back(&mut self, effects: Vec<String>) {
        self.swap_back = Some(effects.into_iter().map(plain).collect());
    }

    pub fn verdict(&self) -> Verdict {
        self.findings.iter().map(|(verdict, ..)| *verdict).max().unwrap_or_default()
    }
}

/// Findings quote pods, which must not get to drive the terminal.
fn plain(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.facts.iter().try_for_each(|fact| writeln!(out, "{fact}"))?;
        for (level, title) in [(Verdict::Unsafe, "Change before a swap"), (Verdict::Caution, "Know before a swap")] {
            let mut findings: Vec<_> = self.findings.iter().filter(|(verdict, ..)| *verdict == level).collect();
            findings.sort_by_key(|(.., remedy)| *remedy);
            if !findings.is_empty() {
                writeln!(out, "\n{title}:")?;
            }
            for alike in findings.chunk_by(|one, other| one.2 == other.2) {
                alike.iter().try_for_each(|(_, finding, _)| writeln!(out, "  - {finding}"))?;
                writeln!(out, "    => {}", alike[0].2)?;
            }
        }
        match self.swap_back.as_deref() {
            None => {}
            Some([]) => writeln!(out, "\nA swap back to the stock kubelet would restart none of these pods.")?,
            Some(effects) => {
                writeln!(out, "\nOn a swap back to the stock kubelet:")?;
                effects.iter().try_for_each(|effect| writeln!(out, "  - {effect}"))?;
            }
        }
        let verdict = match self.verdict() {
            Verdict::Safe => "A swap to ferrolet is safe, and restarts nothing.",
            Verdict::Caution => "A swap to ferrolet works, with the effects above.",
            Verdict::Unsafe => "A swap to ferrolet is not safe.",
        };
        writeln!(out, "\n{verdict}")
    }
}
