//! The rows as Markdown tables, one for each section.

use super::figures::{Column, Figure, Row, rounded, times};

pub fn markdown(rows: &[Row]) -> String {
    let mut sections: Vec<&str> = Vec::new();
    for row in rows {
        if !sections.contains(&row.section) {
            sections.push(row.section);
        }
    }
    let table = |title: &&str| {
        let rows: Vec<_> = rows.iter().filter(|row| row.section == *title).collect();
        format!("### {title}\n\n{}", aligned(&cells(&rows)))
    };
    sections.iter().map(table).collect::<Vec<_>>().join("\n")
}

/// The heading and the rows, without the columns that nothing fills.
fn cells(rows: &[&Row]) -> Vec<Vec<String>> {
    let mut lines = vec![vec![String::new()]];
    lines.extend(rows.iter().map(|row| vec![format!("{} ({})", row.name, row.unit)]));
    let mut add = |heading: &str, cell: &dyn Fn(&Row) -> Option<String>| {
        if rows.iter().any(|row| cell(row).is_some()) {
            let cells = [heading.to_owned()].into_iter().chain(rows.iter().map(|row| cell(row).unwrap_or_default()));
            lines.iter_mut().zip(cells).for_each(|(line, cell)| line.push(cell));
        }
    };
    for column in Column::ALL {
        add(column.title(), &|row| row.of(column).map(median_and_p99));
        if column != Column::Stock {
            add("Ratio", &|row| row.ratio(column).map(times));
            add("Floor", &|row| Some(rounded(row.of(column)?.floor.as_ref()?.median())));
        }
    }
    lines
}

fn median_and_p99(figure: &Figure) -> String {
    let median = rounded(figure.samples.median());
    figure.samples.p99().map_or(median.clone(), |p99| format!("{median} ({})", rounded(p99)))
}

/// Pads the cells, so that the table reads well in a terminal too.
fn aligned(lines: &[Vec<String>]) -> String {
    let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..lines[0].len()).map(width).collect();
    let rule = widths.iter().enumerate().map(|(at, width)| "-".repeat(width - 1) + if at == 0 { "-" } else { ":" });
    let rule: Vec<_> = rule.collect();
    let text = |line: &Vec<String>| {
        let rest = line.iter().zip(&widths).skip(1).map(|(cell, width)| format!(" {cell:>width$} |"));
        format!("| {:1$} |{2}\n", line[0], widths[0], rest.collect::<String>())
    };
    [&lines[0], &rule].into_iter().chain(&lines[1..]).map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::super::figures::{Samples, add};
    use super::*;

    #[test]
    fn a_table_has_only_the_columns_that_were_measured() {
        let mut rows = Vec::new();
        let mut measured = |section, column, name: &str, values: &[f64], floor: &[f64]| {
            let (samples, floor) = (Samples::new(values.to_vec()).unwrap(), Samples::new(floor.to_vec()));
            add(&mut rows, section, column, Figure { name: name.into(), unit: "ms", samples, floor });
        };
        measured("Pods", Column::Containerd, "Start", &[20.0, 30.0, 10.0], &[15.0]);
        measured("Alone", Column::Containerd, "Idle", &[7.0], &[]);
        measured("Pods", Column::Containerd, "Many", &[1.0], &[]);
        measured("Pods", Column::Stock, "Start", &[100.0], &[]);
        let expected = "\
### Pods

|            | kubelet |    ferrolet | Ratio | Floor |
| ---------- | ------: | ----------: | ----: | ----: |
| Start (ms) |     100 | 20.0 (30.0) |  5.0x |  15.0 |
| Many (ms)  |         |        1.00 |       |       |

### Alone

|           | ferrolet |
| --------- | -------: |
| Idle (ms) |     7.00 |
";
        assert_eq!(markdown(&rows), expected);
    }
}
