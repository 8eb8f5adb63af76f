// The two rules of style that Deno's linter lacks.
export default {
  name: "gpupool",
  rules: {
    "one-declaration": {
      create: (context) => ({
        VariableDeclaration(node) {
          if (node.declarations.length === 1) return;
          const inLoop = node.parent.type === "ForStatement";
          const exported = node.parent.type === "ExportNamedDeclaration" ? "export " : "";
          const statements = node.declarations.map((each) => `${node.kind} ${context.sourceCode.getText(each)};`);
          const fix = inLoop ? undefined : (fixer) => fixer.replaceText(node, statements.join(`\n${exported}`));
          context.report({ node, message: "Declare one thing in a statement", fix });
        },
      }),
    },
    "no-comma-operator": {
      create: (context) => ({
        SequenceExpression: (node) => context.report({ node, message: "Write statements, not the comma operator" }),
      }),
    },
  },
};
