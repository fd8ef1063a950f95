// The parts of the native API's messages that the console reads, and what its pages have in common.

interface View {
  title(): string;
  /** Fetches what `render` shows. */
  load(): Promise<void>;
  render(): Element;
  /** Milliseconds between loads. */
  every: number;
}

/** A part of a sandbox's page. */
interface Tab {
  load(sandbox: Sandbox): Promise<void>;
  render(sandbox: Sandbox): Element;
}

interface Status {
  team: string;
  version: string;
  store: { problem: string | null } | null;
}

interface Save {
  id: string;
  at: string;
}

interface Recovery {
  at: string;
  reason: string;
  detail: string | null;
  save: (Save & { memory: boolean; commands: { argv: string[] }[] }) | null;
}

interface Sandbox {
  id: string;
  name: string | null;
  state: string;
  reason: string;
  template: string;
  isolation: string;
  owner: string;
  parent: string | null;
  cpus: number;
  memory_bytes: number;
  disk_bytes: number;
  disk_used_bytes: number | null;
  memory_image_bytes: number | null;
  idle_seconds: number | null;
  deadline: string | null;
  expires_at: string | null;
  purge_at: string | null;
  awake: { because: string; until: string | null } | null;
  quarantine: { at: string } | null;
  dump_failure: string | null;
  metadata: Record<string, string>;
  saved_at: string | null;
  save_lag_seconds: number | null;
  save_failure: string | null;
  held: boolean;
  download: { done_bytes: number; total_bytes: number } | null;
  recovery: Recovery | null;
  created_at: string;
  changed_at: string;
}

interface Pricing {
  name: string | null;
  currency: string;
  example: boolean;
}

interface Overview {
  sandboxes: (Sandbox & { cost: number | null; active_at: string | null })[];
  next: string | null;
  counts: Record<string, number>;
  pricing: Pricing;
}

interface Happening {
  sequence: number;
  at: string;
  kind: string;
  reason: string;
  detail: string | null;
  by: string | null;
}

interface Sample {
  at: string;
  cpu_percent: number;
  memory_used_bytes: number;
  disk_used_bytes: number;
  save_lag_seconds: number | null;
}

interface Exit {
  code: number | null;
  reason: string;
  at: string;
}

interface Command {
  id: string;
  argv: string[];
  user: string;
  service: string | null;
  operation: string | null;
  setup: boolean;
  started_at: string;
  exit: Exit | null;
}

interface Operation {
  key: string;
  state: string;
  began_at: string;
  command: string | null;
  argv: string[];
  exit: Exit | null;
  save: string | null;
  settled: boolean;
  rolled_back: boolean;
}

interface OutputLine {
  type: string;
  offset?: number;
  length?: number;
  text?: string;
  base64?: string;
  detail?: string;
}

interface Snapshot {
  id: string;
  name: string | null;
  memory_image_bytes: number | null;
  undo: boolean;
  created_at: string;
}

interface Diff {
  changes: { path: string; kind: string }[];
  truncated: boolean;
}

interface FileEntry {
  name: string;
  path: string;
  kind: string;
  size_bytes: number;
  owner: string;
  modified_at: string | null;
  link_target: string | null;
}

type Part = "rebuilds" | "active_compute" | "retained_storage" | "idle_time" | "lifecycle" | "platform" | "operations";

type Sheet = Record<Part | "total", number> & { lines: { part: Part; arithmetic: string; cost: number }[] };

type Strategy = Sheet & { per_task: number | null; base: number; slope: number };

type Way = "ephemeral" | "persistent" | "hybrid";

type Priced = Record<Way, Strategy> & {
  rates: { name: string | null; date: string | null; source: string | null; currency: string };
  measured: Sheet & { since: string };
  workload: Record<string, number>;
  break_even_tasks: number | null;
  pays_up_to_tasks: number | null;
};

interface CostReport {
  priced: Priced[];
  example: boolean;
  idle: { id: string; name: string | null; owner: string; state: string; active_at: string; monthly_cost: number }[];
}

interface UsageReport {
  pricing: Pricing;
  total: { usage: Record<string, number>; cost: Sheet };
}
