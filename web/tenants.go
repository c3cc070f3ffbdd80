package web

import (
	"cmp"
	"maps"
	"slices"
)

const (
	// maxTenantCount bounds a tenantTable. Further tenants are counted together.
	maxTenantCount = 1000
	// listedTenantCount is the number of tenants that have a row of their own in a snapshot.
	listedTenantCount = 50
)

type tenantCounts struct {
	RequestCount  int `json:"requestCount"`
	RejectedCount int `json:"rejectedCount"`
	FailedCount   int `json:"failedCount"`
	tokenUsage
}

// A tenantRow is a tenant's usage in the last five minutes.
type tenantRow struct {
	Name         string `json:"name"` // empty in the row that sums the unlisted tenants
	RunningCount int    `json:"runningCount"`
	tenantCounts
}

func (r *tenantRow) addCounts(counts *tenantCounts) {
	r.RequestCount += counts.RequestCount
	r.RejectedCount += counts.RejectedCount
	r.FailedCount += counts.FailedCount
	r.addUsage(counts.tokenUsage)
}

func sumTenantWindow(usage *window[tenantCounts], now milliseconds) (row tenantRow) {
	for counts := range usage.getLiveSlots(now) {
		row.addCounts(counts)
	}
	return row
}

// A tenantTable holds the recent usage of each tenant, by label.
type tenantTable struct {
	usageByLabel  map[string]*window[tenantCounts]
	overflowUsage window[tenantCounts]
	sweptIndex    int          // the slot index of the last removal of idle tenants
	discarded     tenantCounts // receives the counts of requests without a tenant
}

// getCounts returns the current counts of the tenant with label.
func (t *tenantTable) getCounts(label string, now milliseconds) *tenantCounts {
	if label == "" {
		return &t.discarded
	}
	if index := getSlotIndex(now); index != t.sweptIndex {
		t.sweptIndex = index
		maps.DeleteFunc(t.usageByLabel, func(_ string, usage *window[tenantCounts]) bool { return sumTenantWindow(usage, now) == tenantRow{} })
	}
	usage := t.usageByLabel[label]
	if usage == nil {
		if usage = &t.overflowUsage; len(t.usageByLabel) < maxTenantCount {
			usage = new(window[tenantCounts])
			t.usageByLabel[label] = usage
		}
	}
	return usage.getSlot(now)
}

// listRows returns the active tenants by descending token count, followed by the sum of those beyond listedTenantCount.
func (t *tenantTable) listRows(running []*liveRequest, now milliseconds) (rows []tenantRow) {
	rowByLabel := map[string]tenantRow{}
	for label, usage := range t.usageByLabel {
		rowByLabel[label] = sumTenantWindow(usage, now)
	}
	for _, request := range running {
		row := rowByLabel[request.Tenant]
		row.RunningCount++
		rowByLabel[request.Tenant] = row
	}
	for label, row := range rowByLabel {
		if label != "" && row != (tenantRow{}) {
			row.Name = label
			rows = append(rows, row)
		}
	}
	slices.SortFunc(rows, func(a, b tenantRow) int {
		return cmp.Or(b.PromptTokens+b.CompletionTokens-a.PromptTokens-a.CompletionTokens, b.RequestCount-a.RequestCount, cmp.Compare(a.Name, b.Name))
	})
	rowCount, others := min(len(rows), listedTenantCount), sumTenantWindow(&t.overflowUsage, now)
	for _, row := range rows[rowCount:] {
		others.RunningCount += row.RunningCount
		others.addCounts(&row.tenantCounts)
	}
	if rows = rows[:rowCount]; others != (tenantRow{}) {
		rows = append(rows, others)
	}
	return rows
}
