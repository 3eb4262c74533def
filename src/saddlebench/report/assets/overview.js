// The first screen: the overall ranking and the methods-by-tasks heat map of one setting and track.
"use strict";

/** The upper limits of the heat map's colour classes, as factors over the best error. The last class has none. */
const HEAT_LIMITS = [1.1, 1.5, 3, 10, 30];
const MAX_WIDE_COLUMNS = 4;
const TRACK_TITLES = { defaults: "defaults (no tuning)", tuned: "tuned (equal search budget)" };

function renderOverview(state) {
  const { overviews } = report;
  const inSetting = overviews.filter((overview) => overview.setting === (state.get("setting") ?? overviews[0].setting));
  if (inSetting.length === 0) return renderMissing("setting", state.get("setting"));
  const overview = inSetting.find(({ track }) => track === state.get("track")) ?? inSetting[0];
  const settings = listUnique(overviews.map(({ setting }) => setting)).map((setting) => [setting]);
  const tracks = inSetting.map(({ track }) => [track, TRACK_TITLES[track]]);
  const { standings } = overview;
  return [
    createElement(
      "div",
      { class: "title-row" },
      createHeading(standings ? "Overall ranking" : "Results"),
      createToolbar(
        createSelect("Setting", "setting", settings, overview.setting),
        createSelect("Track", "track", tracks, overview.track),
      ),
    ),
    createNote(
      standings
        ? "Score: geometric mean of error over target, with its 95% confidence interval; lower is better. Within a range of ranks the order is uncertain."
        : "An overall ranking needs two tasks that each have two methods.",
    ),
    createHeatLegend(overview),
    createElement("p", { class: "note scroll-hint" }, "Scroll the table to the right for the heat map."),
    createScrollRegion("Methods by tasks", createOverviewTable(overview)),
    overview.columns.length > MAX_WIDE_COLUMNS && createColumnKey(overview.columns),
    standings && createNotes(standings.notes),
    standings && createProfileSection(overview, state),
  ];
}

function createHeatLegend(overview) {
  const titles = [...HEAT_LIMITS.map((limit) => `≤${limit}×`), `>${HEAT_LIMITS.at(-1)}×`];
  const entries = overview.columns.flatMap(({ cells }) =>
    cells.map((cell) => findResult(report.tables[cell.table], cell.method).entry),
  );
  const createKey = (className, mark, text) =>
    createElement("span", {}, createElement("i", { class: className }, mark), text);
  return createElement(
    "p",
    { class: "note heat-legend" },
    createElement(
      "span",
      {},
      "Cells: rank on the task, shared unless a difference is significant; ⁺ if a better mean has a worse rank. Colour: error over the best",
    ),
    createElement(
      "span",
      {},
      titles.map((title, level) => createElement("i", { class: `heat-${level}` }, title)),
    ),
    entries.some((entry) => entry.diverged) && [
      createKey("heat-5 diverged", "", " some seeds diverged"),
      createKey("all-diverged", "×", " all diverged"),
    ],
    overview.columns.some(({ cells }) => cells.every(({ factor }) => factor === null)) &&
      createElement("span", {}, "No colour: not in the overall score"),
    entries.some((entry) => entry.outsideGuarantee) &&
      createKey("heat-5 outside", "9", " or †: outside the method's guarantee"),
  );
}

function createOverviewTable(overview) {
  const { standings, scores = [] } = overview;
  const columns = [...Map.groupBy(overview.columns, (column) => column.family).values()].flat();
  const isWide = columns.length <= MAX_WIDE_COLUMNS;
  const labels = listUnique([...scores, ...columns.flatMap(({ cells }) => cells)].map(({ method }) => method));
  const leadingColumns = listLeadingColumns(overview, labels, isWide);
  const trailingTitles = standings ? ["tables", "best in", "diverged in"] : [];
  const createRow = (label, rowIndex) => {
    const entries = standings?.rows[rowIndex];
    return createElement(
      "tr",
      {},
      leadingColumns.map((column) => column.createCell(label, rowIndex)),
      columns.map((column, index) =>
        createHeatCell(column, label, isWide, column.family !== columns[index - 1]?.family),
      ),
      trailingTitles.map((title) => createCell(entries?.[standings.header.indexOf(title)] ?? ["-"], true)),
    );
  };
  const [familyHeaders, taskHeaders] = createTaskHeaders(columns, isWide);
  const table = createElement(
    "table",
    { class: `overview ${isWide ? "wide" : "compact"}`, "aria-label": standings?.title, keydown: moveHeatFocus },
    createElement(
      "thead",
      {},
      !isWide && createElement("tr", {}, createElement("td", { colspan: leadingColumns.length }), familyHeaders),
      createElement(
        "tr",
        {},
        leadingColumns.map(({ title, isNumeric }) =>
          createSortHeader(title, isNumeric, title === "method" ? { class: "method" } : {}),
        ),
        taskHeaders,
        trailingTitles.map((title) => createSortHeader(title, true)),
      ),
    ),
    createElement("tbody", {}, labels.map(createRow)),
  );
  table.querySelector("tbody .heat a").tabIndex = 0;
  return table;
}

/** Return the columns before the heat map. A method that is in no scored table has no row in the standings. */
function listLeadingColumns({ standings, scores }, labels, isWide) {
  const getEntry = (title, rowIndex) => standings.rows[rowIndex]?.[standings.header.indexOf(title)] ?? ["-"];
  const createStandingsColumn = (title) => ({
    title,
    isNumeric: true,
    createCell: (_, rowIndex) => createCell(getEntry(title, rowIndex), true),
  });
  const method = {
    title: "method",
    createCell: (label) =>
      createElement("th", { scope: "row", class: "method", title: label }, createMethodLink(label)),
  };
  const hasProvenance = labels.some((label) => findMethod(label).declared?.provenance);
  const source = hasProvenance
    ? [{ title: "provenance", createCell: (label) => createProvenanceCell(label, isWide) }]
    : [];
  if (!standings) return [method, ...source];
  const ends = scores
    .flatMap(({ interval }) => interval)
    .filter((value) => value > 0)
    .map(Math.log);
  const range = [Math.min(...ends), Math.max(...ends)];
  const createScoreCell = (_, rowIndex) => {
    const interval = scores[rowIndex]?.interval;
    if (interval?.[0] == null) return createCell([`ran ${getEntry("tables", rowIndex)[0]} tasks`], true);
    const entry = getEntry("score", rowIndex);
    return createCell(entry, true, [entry[0], createIntervalBar(interval, range)]);
  };
  const score = { title: "score", isNumeric: true, createCell: createScoreCell };
  return [createStandingsColumn("#"), method, score, createStandingsColumn("bytes"), ...source];
}

/** A compact heat map leaves room only for the evidence, so the citation is then in the cell's title. */
function createProvenanceCell(label, isWide) {
  const provenance = findMethod(label).declared?.provenance;
  if (!provenance) return createElement("td", { class: "provenance" }, "-");
  const { citation, checked_against: evidence } = provenance;
  const badge = createElement("span", { class: `badge ${evidence}` }, evidence);
  return createElement(
    "td",
    { class: "provenance", title: `${citation}, ${report.evidenceTitles[evidence]}` },
    badge,
    isWide && ` ${citation}`,
  );
}

/** Draw [score, low, high] on the logarithmic range [start, end]. */
function createIntervalBar([score, low, high], [start, end]) {
  const getPercent = (value) => (100 * (Math.log(value || score) - start)) / (end - start || 1);
  return createElement(
    "span",
    { class: "interval", "aria-hidden": "true" },
    createElement("i", { style: `left: ${getPercent(low)}%; right: ${100 - getPercent(high)}%` }),
    createElement("b", { style: `left: ${getPercent(score)}%` }),
  );
}

/** A compact heat map names each family once, and gives its tasks letters. */
function createTaskHeaders(columns, isWide) {
  const families = [...Map.groupBy(columns, (column) => column.family)];
  const familyHeaders = families.map(([family, { length }]) =>
    createElement(
      "th",
      { scope: "colgroup", colspan: length, class: "family" },
      createElement("span", { title: family }, family),
    ),
  );
  const createHeader = (column, index) => {
    const href = getTableFragment(report.tables[column.cells[0].table]);
    const wrappedLabel = column.task.split(/(?<=[[,])/).flatMap((part) => [part, createElement("wbr")]);
    const text = isWide ? wrappedLabel : getColumnLetter(index);
    const link = createElement(
      "a",
      { href, "aria-label": column.task, ...(!isWide && createTooltipListeners(() => [column.task])) },
      text,
    );
    return createElement("th", { scope: "col", class: `task ${index === 0 ? "family-start" : ""}` }, link);
  };
  return [familyHeaders, families.flatMap(([, members]) => members.map(createHeader))];
}

function getColumnLetter(index) {
  return index < 26 ? String.fromCharCode(97 + index) : `${index + 1}`;
}

function createColumnKey(columns) {
  const createItem = ({ task, cells }, index) =>
    createElement(
      "li",
      {},
      createElement("b", {}, getColumnLetter(index)),
      " ",
      createElement("a", { href: getTableFragment(report.tables[cells[0].table]) }, task),
    );
  const families = [...Map.groupBy(columns, (column) => column.family).values()];
  return createElement(
    "details",
    { class: "note column-key" },
    createElement("summary", {}, "The tasks of the columns"),
    createElement(
      "div",
      {},
      families.map((members) => createElement("ul", {}, members.map(createItem))),
    ),
  );
}

function createTooltipListeners(getLines) {
  const show = (event) => showTooltip(event.currentTarget.getBoundingClientRect(), getLines());
  return { pointerenter: show, focus: show, pointerleave: hideTooltip, blur: hideTooltip };
}

function createHeatCell(column, label, isWide, startsFamily) {
  const cell = column.cells.find(({ method }) => method === label);
  const classes = ["heat", startsFamily && "family-start"];
  if (!cell) return createElement("td", { class: classes.filter(Boolean).join(" ") });
  const table = report.tables[cell.table];
  const { entry, rank, score } = findResult(table, label);
  const allDiverged = entry.diverged === table.seedCount;
  classes.push(
    cell.factor !== null && `heat-${HEAT_LIMITS.filter((limit) => cell.factor > limit).length}`,
    allDiverged ? "all-diverged" : entry.diverged > 0 && "diverged",
    entry.outsideGuarantee && "outside",
  );
  const getLines = () =>
    [
      `${label} on ${column.task}`,
      `${table.metrics[0].title}: ${score[0]}`,
      rank[1] === null ? "not ranked: too few seeds" : `rank ${rank[0]}`,
      cell.factor !== null && `${formatNumber(Number(cell.factor.toPrecision(3)))} times the best error`,
      entry.outsideGuarantee && `† outside its guarantee: ${entry.outsideGuarantee}`,
      table.config,
    ].filter(Boolean);
  const mark = allDiverged ? "×" : rank[0].replace(/ to .*/, "⁺");
  const link = createElement(
    "a",
    { href: getTableFragment(table, label), tabindex: -1, ...createTooltipListeners(getLines) },
    isWide ? [createElement("b", {}, mark), score[0]] : mark,
  );
  return createElement("td", { class: classes.filter(Boolean).join(" ") }, link);
}

/** The heat map is one tab stop, within which the arrow keys move to the next cell that has a result. */
function moveHeatFocus(event) {
  const move = ARROW_MOVES[event.key];
  const cell = event.target.closest(".heat");
  if (!move || !cell) return;
  event.preventDefault();
  const { rows } = cell.closest("tbody");
  let [row, column] = [cell.parentElement.sectionRowIndex, cell.cellIndex];
  let next;
  do {
    [row, column] = [row + move.row, column + move.column];
    next = rows[row]?.cells[column];
  } while (next?.matches(".heat:empty"));
  if (!next?.matches(".heat")) return;
  event.target.tabIndex = -1;
  next.firstChild.tabIndex = 0;
  next.firstChild.focus();
}

function createProfileSection({ scores }, state) {
  const labels = scores.map(({ method }) => method);
  const selected = getSelectedLabels(state, labels);
  const lines = scores.map(({ method, profile: [x, y] }, index) => ({
    label: method,
    x,
    y,
    isStepped: true,
    isBackground: !selected.includes(method),
    ...getLineStyle(index),
  }));
  const chart = createChart({
    lines,
    xTitle: "error over the best method's",
    yTitle: "fraction of tasks",
    yLimits: { min: -0.02, max: 1.02 },
  });
  return createSection(
    "Performance profiles",
    createElement("div", { class: "with-picker" }, chart, createMethodPicker(labels, selected)),
    createNote(
      "The fraction of tasks on which a method's error is within a factor of the best method's; higher is better.",
    ),
  );
}
