//! The comparisons with portmap as bars, on a logarithmic scale.

const LABELS: f64 = 300.0;
const DECADE: f64 = 90.0;
const ROW: f64 = 34.0;
const TOP: f64 = 44.0;
/// Where the bars begin, in ms.
const ORIGIN: f64 = 0.5;
const SERIES: [(&str, &str); 2] = [
    ("berth", "#1f6feb"),
    ("portmap's fastest backend", "#9aa4b0"),
];

pub fn draw(rows: &[(String, [f64; 2])]) -> String {
    let x = |ms: f64| LABELS + DECADE * (ms / ORIGIN).log10().max(0.0);
    let slowest = rows
        .iter()
        .flat_map(|(_, figures)| *figures)
        .fold(1.0, f64::max);
    let (width, bottom) = (x(slowest) + 80.0, TOP + ROW * rows.len() as f64);
    let mut lines = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0} {}" font-family="sans-serif" font-size="12" fill="#24292f">"##,
            bottom + 28.0
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
    ];
    let bar = |left: f64, top: f64, right: f64, colour: &str, text: &str| {
        format!(
            r#"<rect x="{left}" y="{top}" width="{:.1}" height="12" fill="{colour}"/><text x="{:.1}" y="{}">{text}</text>"#,
            right - left,
            right + 5.0,
            top + 10.0
        )
    };
    for ((name, colour), left) in SERIES.into_iter().zip([LABELS, LABELS + 80.0]) {
        lines.push(bar(left, 14.0, left + 12.0, colour, name));
    }
    for tick in (0..)
        .map(|power| 10_f64.powi(power))
        .take_while(|tick| *tick <= slowest)
    {
        let (at, below) = (x(tick), bottom + 14.0);
        lines.push(format!(
            r##"<path d="M{at:.1} {}V{bottom}" stroke="#e1e4e8"/><text x="{at:.1}" y="{below}" text-anchor="middle">{tick} ms</text>"##,
            TOP - 6.0
        ));
    }
    for ((label, figures), index) in rows.iter().zip(0..) {
        let top = TOP + ROW * f64::from(index);
        lines.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#,
            LABELS - 8.0,
            top + 17.0
        ));
        for ((figure, (_, colour)), down) in figures.iter().zip(SERIES).zip([0.0, 13.0]) {
            let text = format!("{figure:.*}", usize::from(*figure < 10.0));
            lines.push(bar(LABELS, top + down, x(*figure), colour, &text));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
